#include "seek/pack.h"

#include <atomic>

#include "seek/hash.h"

namespace feedline::seek {
namespace {

// This many listings are kept in a process's own memory, where they spare small packs a system call for each search.
constexpr size_t kMostListingsKept = 1 << 18;
constexpr size_t kWindow = 256;
// Keys are hashes, so three guesses are enough for a sound directory of any size.
constexpr int kMostGuesses = 8;

std::atomic<size_t> kept_descriptors{0}, kept_listings{0};

bool reserve(std::atomic<size_t>& used, size_t amount, size_t limit) {
    if ((used += amount) <= limit) return true;
    used -= amount;
    return false;
}

std::optional<Listing> look_up(const Listing* begin, const Listing* end, uint64_t key) {
    const Listing* const found = std::partition_point(begin, end, [&](const Listing& each) { return each.key < key; });
    return found != end && found->key == key ? std::optional(*found) : std::nullopt;
}

}  // namespace

uint64_t fresh_checksum(const std::vector<Listing>& directory) {
    return digest({reinterpret_cast<const uint8_t*>(directory.data()), directory.size() * sizeof(Listing)}).key;
}

uint64_t merged_checksum(size_t count, size_t file_size) {
    return fresh_checksum({{count, file_size}});
}

Pack::Pack(const std::string& path, std::vector<Listing>& directory)
    : path_(path), file_(std::make_unique<File>(path)) {
    state_ = load(directory);
    if (state_ == PackState::kLoaded && reserve(kept_listings, directory.size(), kMostListingsKept))
        directory_ = directory;
    if (!reserve(kept_descriptors, 1, spare_descriptors())) file_.reset();
}

Pack::~Pack() {
    kept_listings -= directory_.size();
    kept_descriptors -= file_ != nullptr;
}

PackState Pack::load(std::vector<Listing>& directory) {
    Header header;
    file_size_ = file_->size();
    if (!file_->is_regular()) return PackState::kUnreadable;
    if (file_size_ < sizeof header) return PackState::kDamaged;
    if (!file_->read(0, sizeof header, &header)) return PackState::kUnreadable;
    const bool is_fresh = header.magic == kFresh.magic && file_size_ <= kLargestFreshPack;
    const bool is_merged =
        header.magic == kMerged.magic && header.checksum == merged_checksum(header.count, file_size_);
    if (!(is_fresh || is_merged) || header.count > (file_size_ - sizeof header) / sizeof(Listing))
        return PackState::kDamaged;
    count_ = header.count;
    offset_bits_ = (is_fresh ? kFresh : kMerged).offset_bits;
    if (count_ > kMostListingsRead || (is_merged && kept_listings + count_ > kMostListingsKept))
        return PackState::kLoaded;

    directory.resize(count_);
    if (!file_->read(sizeof header, count_ * sizeof(Listing), directory.data())) return PackState::kUnreadable;
    const auto is_inside = [&](const Listing& listing) { return place_of(listing).has_value(); };
    const bool is_sound = (is_merged || fresh_checksum(directory) == header.checksum) &&
                          std::all_of(directory.begin(), directory.end(), is_inside);
    return is_sound ? PackState::kLoaded : PackState::kDamaged;
}

std::optional<Place> Pack::place_of(const Listing& listing) const {
    const Place place{listing.place & ((uint64_t(1) << offset_bits_) - 1), listing.place >> offset_bits_};
    const bool is_inside = place.offset >= sizeof(Header) && place.offset + place.size <= file_size_;
    return is_inside ? std::optional(place) : std::nullopt;
}

bool Pack::fetch(uint64_t key, std::vector<uint8_t>& entry) const {
    std::optional<File> reopened;
    const auto file = [&]() -> const File& { return file_ ? *file_ : reopened ? *reopened : reopened.emplace(path_); };
    const std::optional<Listing> listing =
        directory_.empty() ? search(file(), key) : look_up(directory_.data(), directory_.data() + count_, key);
    const std::optional<Place> place = listing ? place_of(*listing) : std::nullopt;
    if (!place || place->size > kLargestEntry) return false;
    entry.resize(place->size);
    return file().read(place->offset, place->size, entry.data());
}

// Guesses the key's position from its value, reads the listings around that, and narrows the range.
std::optional<Listing> Pack::search(const File& file, uint64_t key) const {
    size_t low = 0, high = count_;
    uint64_t low_key = 0, high_key = UINT64_MAX;
    Listing window[kWindow];
    for (int guesses = 0; guesses < kMostGuesses && low < high; ++guesses) {
        const size_t length = std::min(kWindow, high - low);
        const size_t guess = low + size_t(double(key - low_key) / (double(high_key - low_key) + 1) * (high - low));
        const size_t first = std::clamp(guess - std::min(guess, length / 2), low, high - length);
        if (!file.read(sizeof(Header) + first * sizeof(Listing), length * sizeof(Listing), window)) break;
        if (key < window[0].key) {
            high = first;
            high_key = window[0].key;
        } else if (key > window[length - 1].key) {
            low = first + length;
            low_key = window[length - 1].key;
        } else {
            return look_up(window, window + length, key);
        }
    }
    return {};
}

}  // namespace feedline::seek
