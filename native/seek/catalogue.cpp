#include "seek/catalogue.h"

#include "file.h"
#include "seek/hash.h"

namespace feedline::seek {
namespace {

constexpr uint64_t kMagic = 0x31304B4545534C46;  // These bytes spell "FLSEEK01".
constexpr size_t kMostPendingBytes = 16 << 20;
constexpr size_t kLargestPack = 4 * kMostPendingBytes;

struct Header {
    uint64_t magic, count, checksum;
};

struct Listing {
    uint64_t key;
    uint32_t offset, size;
};

uint64_t checksum(const std::vector<Listing>& directory) {
    return digest({reinterpret_cast<const uint8_t*>(directory.data()), directory.size() * sizeof(Listing)}).key;
}

}  // namespace

bool Catalogue::fetch(uint64_t key, size_t size, uint8_t* target) {
    std::unique_lock lock(mutex_);
    if (const auto found = pending_.find(key); found != pending_.end()) {
        if (found->second.size() != size) return false;
        std::memcpy(target, found->second.data(), size);
        return true;
    }
    const Slot slot = slot_for(key);
    if (slot.offset == 0) return false;
    const std::string path = packs_[slot.pack];
    lock.unlock();
    return File(path).read(slot.offset, size, target);
}

void Catalogue::record(uint64_t key, Bytes entry) {
    const std::lock_guard lock(mutex_);
    if (pending_bytes_ >= kMostPendingBytes) return;
    drop_pending(key);
    pending_.try_emplace(key, entry.data, entry.data + entry.size);
    pending_bytes_ += sizeof(Listing) + entry.size;
}

Catalogue::PackState Catalogue::add_pack(const std::string& path) {
    const File file(path);
    Header header;
    if (!file.is_regular()) return PackState::kUnreadable;
    if (file.size() < sizeof header || file.size() > kLargestPack) return PackState::kDamaged;
    if (!file.read(0, sizeof header, &header)) return PackState::kUnreadable;
    if (header.magic != kMagic || header.count > (file.size() - sizeof header) / sizeof(Listing))
        return PackState::kDamaged;
    std::vector<Listing> directory(header.count);
    if (!file.read(sizeof header, directory.size() * sizeof(Listing), directory.data())) return PackState::kUnreadable;
    const auto is_inside = [&](const Listing& listing) {
        return listing.offset >= sizeof header && size_t(listing.offset) + listing.size <= file.size();
    };
    if (checksum(directory) != header.checksum || !std::all_of(directory.begin(), directory.end(), is_inside))
        return PackState::kDamaged;

    const std::lock_guard lock(mutex_);
    make_room(used_slots_ + directory.size());
    packs_.push_back(path);
    for (const Listing& listing : directory) {
        Slot& slot = slot_for(listing.key);
        used_slots_ += slot.offset == 0;
        slot = {listing.key, uint32_t(packs_.size() - 1), listing.offset};
        drop_pending(listing.key);
    }
    return PackState::kLoaded;
}

std::vector<uint8_t> Catalogue::pack_pending(size_t largest) {
    const std::lock_guard lock(mutex_);
    std::vector<Listing> directory;
    size_t size = sizeof(Header);
    for (const auto& [key, entry] : pending_) {
        if (size + sizeof(Listing) + entry.size() > std::min(largest, kLargestPack)) continue;
        directory.push_back({key, 0, uint32_t(entry.size())});
        size += sizeof(Listing) + entry.size();
    }
    if (directory.empty()) return {};
    std::sort(directory.begin(), directory.end(), [](const Listing& a, const Listing& b) { return a.key < b.key; });

    std::vector<uint8_t> pack(size);
    size_t offset = sizeof(Header) + directory.size() * sizeof(Listing);
    for (Listing& listing : directory) {
        listing.offset = offset;
        std::memcpy(&pack[offset], pending_[listing.key].data(), listing.size);
        offset += listing.size;
    }
    store(pack.data(), Header{kMagic, directory.size(), checksum(directory)});
    std::memcpy(&pack[sizeof(Header)], directory.data(), directory.size() * sizeof(Listing));
    return pack;
}

size_t Catalogue::published_count() {
    const std::lock_guard lock(mutex_);
    return used_slots_;
}

size_t Catalogue::pending_count() {
    const std::lock_guard lock(mutex_);
    return pending_.size();
}

// Returns the slot that holds `key`, or the empty one where it belongs.
Catalogue::Slot& Catalogue::slot_for(uint64_t key) {
    // The low bits choose the slot, because a pack is sorted by the high bits and would fill neighbouring slots.
    const size_t mask = slots_.size() - 1;
    size_t index = key & mask;
    while (slots_[index].offset != 0 && slots_[index].key != key) index = (index + 1) & mask;
    return slots_[index];
}

void Catalogue::make_room(size_t count) {
    size_t size = slots_.size();
    while (count > size / 4 * 3) size *= 2;
    if (size == slots_.size()) return;
    std::vector<Slot> previous(size);
    previous.swap(slots_);
    for (const Slot& slot : previous) {
        if (slot.offset != 0) slot_for(slot.key) = slot;
    }
}

void Catalogue::drop_pending(uint64_t key) {
    const auto found = pending_.find(key);
    if (found == pending_.end()) return;
    pending_bytes_ -= sizeof(Listing) + found->second.size();
    pending_.erase(found);
}

}  // namespace feedline::seek
