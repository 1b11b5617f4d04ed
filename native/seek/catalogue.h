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

// Many threads may use one at the same time. No file is touched while its lock is held.
class Catalogue {
public:
    enum class PackState { kLoaded, kUnreadable, kDamaged };

    // Copies the `size` bytes that are filed under `key` to `target`. The caller must check them.
    bool fetch(uint64_t key, size_t size, uint8_t* target);
    // Replaces what was filed under `key`, unless too much is pending already.
    void record(uint64_t key, Bytes entry);

    // The pack's entries replace those known so far, pending ones included.
    PackState add_pack(const std::string& path);
    // Returns a pack of at most `largest` bytes with as many pending entries as fit, or nothing if none does. They stay
    // pending until the pack is added.
    std::vector<uint8_t> pack_pending(size_t largest);

    size_t published_count();
    size_t pending_count();
    size_t pending_bytes() const { return pending_bytes_; }

    std::atomic<uint64_t> hits{0}, misses{0};

private:
    struct Slot {
        uint64_t key;
        uint32_t pack;
        uint32_t offset;  // This is zero in an empty slot.
    };

    Slot& slot_for(uint64_t key);
    void make_room(size_t count);
    void drop_pending(uint64_t key);

    std::mutex mutex_;
    std::vector<std::string> packs_;
    // The table uses open addressing to save memory, since a data set has millions of entries.
    std::vector<Slot> slots_ = std::vector<Slot>(16);
    size_t used_slots_ = 0;
    std::unordered_map<uint64_t, std::vector<uint8_t>> pending_;
    std::atomic<size_t> pending_bytes_{0};  // This is what the pending entries would add to a pack.
};

}  // namespace feedline::seek
