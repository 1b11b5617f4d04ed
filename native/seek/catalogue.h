// Finds an index entry by its key: in a pack on disk, or among those not yet published.
//
// A pack is kMagic, the number of entries, a checksum of the directory, the directory, and the entries.
#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "buffer.h"

namespace feedline::seek {

// Safe to use from many threads. No file is touched while its lock is held.
class Catalogue {
public:
    enum class PackState { kLoaded, kUnreadable, kDamaged };

    // The `size` bytes filed under `key`, unchecked.
    bool fetch(uint64_t key, size_t size, uint8_t* target);
    // Replaces what was filed under `key`, unless too much is pending already.
    void record(uint64_t key, Bytes entry);

    // The pack's entries replace those known so far, pending ones included.
    PackState add_pack(const std::string& path);
    // As many pending entries as fit a pack of `largest` bytes; nothing if none does. They stay pending until the pack
    // is added.
    std::vector<uint8_t> pack_pending(size_t largest);

    size_t published_count();
    size_t pending_count();
    size_t pending_bytes() const { return pending_bytes_; }

    std::atomic<uint64_t> hits{0}, misses{0};

private:
    struct Slot {
        uint64_t key;
        uint32_t pack;
        uint32_t offset;  // zero in an empty slot
    };

    Slot& slot_for(uint64_t key);
    void make_room(size_t count);
    void drop_pending(uint64_t key);

    std::mutex mutex_;
    std::vector<std::string> packs_;
    std::vector<Slot> slots_ = std::vector<Slot>(16);  // open addressing: a data set has millions
    size_t used_slots_ = 0;
    std::unordered_map<uint64_t, std::vector<uint8_t>> pending_;
    std::atomic<size_t> pending_bytes_{0};  // what they would add to a pack
};

}  // namespace feedline::seek
