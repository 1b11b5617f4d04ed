#include "seek/catalogue.h"

#include <utility>

#include "seek/hash.h"

namespace feedline::seek {
namespace {

constexpr size_t kMostPendingBytes = 16 << 20;
constexpr size_t kMostPreloadedBytes = 8 << 20, kBytesPerNode = 128;

Bytes view(const std::vector<uint8_t>& bytes) {
    return {bytes.data(), bytes.size()};
}

}  // namespace

void Packs::add(std::shared_ptr<const Pack> pack) {
    const std::lock_guard lock(mutex_);
    std::vector<OpenPack> list = *list_;
    const auto is_larger = [&](const OpenPack& other) { return other.pack->count() > pack->count(); };
    list.insert(std::partition_point(list.begin(), list.end(), is_larger), {pack, ++last_serial_});
    list_ = std::make_shared<std::vector<OpenPack>>(std::move(list));
}

void Packs::remove(const std::string& path) {
    List previous;  // This closes the file after the lock has been released.
    const std::lock_guard lock(mutex_);
    std::vector<OpenPack> list;
    for (const OpenPack& each : *list_) {
        if (each.pack->path() != path) list.push_back(each);
    }
    previous = std::exchange(list_, std::make_shared<std::vector<OpenPack>>(std::move(list)));
}

size_t Packs::count() {
    const std::lock_guard lock(mutex_);
    size_t count = 0;
    for (const OpenPack& each : *list_) count += each.pack->count();
    return count;
}

bool Packs::find(uint64_t key, const Accept& accept) {
    Preloaded known;
    std::unique_lock lock(mutex_);
    for (PreloadedMap* const map : {&older_, &newer_}) {
        if (auto node = map->extract(key)) known = std::move(node.mapped());
    }
    const List list = list_;
    lock.unlock();
    if (!known.entry.empty() && accept(view(known.entry))) return true;
    return std::any_of(list->begin(), list->end(), [&](const OpenPack& each) {
        return each.serial > known.last_serial && each.pack->fetch(key, known.entry) && accept(view(known.entry));
    });
}

void Packs::preload(Bytes file) {
    if (file.size < kShortestIndexedScan || !file.starts_with("\xFF\xD8")) return;
    std::unique_lock lock(mutex_);
    const List list = list_;
    const uint64_t last_serial = last_serial_;
    lock.unlock();
    if (list->empty()) return;

    const uint64_t key = digest(file).key;
    Preloaded found;
    const auto has_it = [&](const OpenPack& each) { return each.pack->fetch(key, found.entry); };
    if (std::none_of(list->begin(), list->end(), has_it)) found = {{}, last_serial};
    lock.lock();
    if ((newer_bytes_ += kBytesPerNode + found.entry.size()) > kMostPreloadedBytes) {
        older_ = std::exchange(newer_, {});
        newer_bytes_ = 0;
    }
    newer_[key] = std::move(found);
}

bool Catalogue::find(uint64_t key, const Accept& accept) {
    std::unique_lock lock(mutex_);
    if (const auto found = pending_.find(key); found != pending_.end()) return accept(view(found->second));
    lock.unlock();
    return packs->find(key, accept);
}

void Catalogue::record(uint64_t key, Bytes entry) {
    const std::lock_guard lock(mutex_);
    if (pending_bytes_ >= kMostPendingBytes || entry.size > kLargestEntry) return;
    drop_pending(key);
    pending_.try_emplace(key, entry.data, entry.data + entry.size);
    pending_bytes_ += sizeof(Listing) + entry.size;
}

PackState Catalogue::add_pack(const std::string& path) {
    std::vector<Listing> directory;
    const auto pack = std::make_shared<const Pack>(path, directory);
    if (pack->state() != PackState::kLoaded) return pack->state();
    packs->add(pack);
    const std::lock_guard lock(mutex_);
    for (const Listing& listing : directory) drop_pending(listing.key);
    return PackState::kLoaded;
}

std::vector<uint8_t> Catalogue::pack_pending(size_t largest) {
    const std::lock_guard lock(mutex_);
    std::vector<Listing> directory;
    size_t size = sizeof(Header);
    for (const auto& [key, entry] : pending_) {
        if (directory.size() == kMostListingsRead) break;
        if (size + sizeof(Listing) + entry.size() > std::min(largest, kLargestFreshPack)) continue;
        directory.push_back({key, 0});
        size += sizeof(Listing) + entry.size();
    }
    if (directory.empty()) return {};
    std::sort(directory.begin(), directory.end(), [](const Listing& a, const Listing& b) { return a.key < b.key; });

    std::vector<uint8_t> pack(size);
    size_t offset = sizeof(Header) + directory.size() * sizeof(Listing);
    for (Listing& listing : directory) {
        const std::vector<uint8_t>& entry = pending_[listing.key];
        listing.place = offset | entry.size() << kFresh.offset_bits;
        std::memcpy(&pack[offset], entry.data(), entry.size());
        offset += entry.size();
    }
    store(pack.data(), Header{kFresh.magic, directory.size(), fresh_checksum(directory)});
    std::memcpy(&pack[sizeof(Header)], directory.data(), directory.size() * sizeof(Listing));
    return pack;
}

size_t Catalogue::pending_count() {
    const std::lock_guard lock(mutex_);
    return pending_.size();
}

void Catalogue::drop_pending(uint64_t key) {
    const auto found = pending_.find(key);
    if (found == pending_.end()) return;
    pending_bytes_ -= sizeof(Listing) + found->second.size();
    pending_.erase(found);
}

}  // namespace feedline::seek
