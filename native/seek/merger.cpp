#include "seek/merger.h"

#include <system_error>

namespace feedline::seek {
namespace {

constexpr size_t kWindowBytes = 128 << 10;
constexpr size_t kBytesAtOnce = 4 << 20, kListingsAtOnce = 1 << 16;

[[noreturn]] void fail(int error) {
    throw std::system_error(error, std::generic_category());
}

template <class T>
Bytes bytes_of(const T& value) {
    return {reinterpret_cast<const uint8_t*>(&value), sizeof value};
}

}  // namespace

Bytes Merger::Window::read(const File& file, Place place) {
    if (place.offset + place.size > file.size()) fail(EIO);
    if (place.offset < start || place.offset + place.size > start + bytes.size()) {
        start = place.offset;
        bytes.resize(std::max(place.size, std::min(kWindowBytes, file.size() - start)));
        if (!file.read(start, bytes.size(), bytes.data())) fail(EIO);
    }
    return {bytes.data() + (place.offset - start), place.size};
}

void Merger::Output::flush(int descriptor) {
    for (size_t written = 0; written < bytes.size();) {
        const ssize_t count = ::pwrite(descriptor, &bytes[written], bytes.size() - written, start + written);
        if (count < 0 && errno == EINTR) continue;
        if (count <= 0) fail(count < 0 ? errno : EIO);
        written += count;
    }
    start = end();
    bytes.clear();
}

Merger::Merger(const std::vector<std::string>& paths, int descriptor) : descriptor_(descriptor) {
    // The number of distinct keys is not known yet, so the entries begin after room for all of them.
    directory_.start = entries_.start = sizeof(Header);
    for (const std::string& path : paths) {
        const Input& input = inputs_.emplace_back(path);
        if (input.pack.state() != PackState::kLoaded) continue;
        entries_.start += input.pack.count() * sizeof(Listing);
        queue_next(inputs_.size() - 1);
    }
}

std::vector<PackState> Merger::states() const {
    std::vector<PackState> states;
    for (const Input& input : inputs_) states.push_back(input.pack.state());
    return states;
}

bool Merger::advance() {
    for (size_t done = 0; !heap_.empty() && done < kListingsAtOnce && entries_.bytes.size() < kBytesAtOnce; ++done) {
        std::pop_heap(heap_.begin(), heap_.end());
        const size_t number = heap_.back().second;
        heap_.pop_back();
        copy_current(inputs_[number]);
        queue_next(number);
    }
    directory_.flush(descriptor_);
    entries_.flush(descriptor_);
    if (!heap_.empty()) return true;

    if (::ftruncate(descriptor_, entries_.end()) != 0) fail(errno);
    Output header;
    header.append(bytes_of(Header{kMerged.magic, count_, merged_checksum(count_, entries_.end())}));
    header.flush(descriptor_);
    return false;
}

void Merger::queue_next(size_t number) {
    Input& input = inputs_[number];
    if (input.next == input.pack.count()) return;
    const Place place{sizeof(Header) + input.next++ * sizeof(Listing), sizeof(Listing)};
    input.current = load<Listing>(input.listings.read(input.file, place).data);
    heap_.emplace_back(~input.current.key, number);
    std::push_heap(heap_.begin(), heap_.end());
}

// Skips a key that was written already, and whatever damage would put out of order or make larger than its pack.
void Merger::copy_current(Input& input) {
    const std::optional<Place> place = input.pack.place_of(input.current);
    if (!place || place->size > kLargestEntry || (count_ != 0 && input.current.key <= last_key_)) return;
    if ((input.copied_bytes += place->size) > input.pack.file_size()) return;
    if (entries_.end() >> kMerged.offset_bits != 0) fail(EFBIG);
    last_key_ = input.current.key;
    directory_.append(bytes_of(Listing{last_key_, entries_.end() | place->size << kMerged.offset_bits}));
    entries_.append(input.entries.read(input.file, *place));
    ++count_;
}

}  // namespace feedline::seek
