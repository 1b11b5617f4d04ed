// Finds an index entry by its key: in a pack on disk, or among those not yet published.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <unordered_map>

#include "seek/pack.h"

namespace feedline::seek {

// Walking a shorter scan takes about as long as fetching its entry.
constexpr size_t kShortestIndexedScan = 6 << 10;

// This is shown each entry that is filed under a key, until it returns true.
using Accept = std::function<bool(Bytes)>;

// Holds the open packs. Many threads may use one at the same time, and no file is touched while its lock is held.
class Packs {
public:
    void add(std::shared_ptr<const Pack> pack);
    void remove(const std::string& path);
    // A key that is in two packs counts twice.
    size_t count();

    bool find(uint64_t key, const Accept& accept);
    // Fetches a JPEG's entry now, so that the thread that later decodes the file need not wait for storage.
    void preload(Bytes file);

private:
    struct OpenPack {
        std::shared_ptr<const Pack> pack;
        uint64_t serial;
    };
    using List = std::shared_ptr<const std::vector<OpenPack>>;

    struct Preloaded {
        std::vector<uint8_t> entry;
        uint64_t last_serial = 0;  // If there is no entry, the packs up to this one do not have it.
    };
    using PreloadedMap = std::unordered_map<uint64_t, Preloaded>;

    std::mutex mutex_;
    // The largest pack comes first. The list is replaced and never changed, so a search needs no lock.
    List list_ = std::make_shared<std::vector<OpenPack>>();
    uint64_t last_serial_ = 0;
    // When the newer map is full, it replaces the older, and so entries that nobody came for do not pile up.
    PreloadedMap newer_, older_;
    size_t newer_bytes_ = 0;
};

// Many threads may use one at the same time.
class Catalogue {
public:
    bool find(uint64_t key, const Accept& accept);
    // Replaces what was pending under `key`, unless too much is pending already.
    void record(uint64_t key, Bytes entry);

    // Pending entries that a newly written pack has too are dropped.
    PackState add_pack(const std::string& path);
    // Returns a pack of at most `largest` bytes with as many pending entries as fit, or nothing if none does. They stay
    // pending until the pack is added.
    std::vector<uint8_t> pack_pending(size_t largest);

    size_t pending_count();
    size_t pending_bytes() const { return pending_bytes_; }

    // I/O threads share these, since a stalled one may outlive the catalogue.
    const std::shared_ptr<Packs> packs = std::make_shared<Packs>();
    std::atomic<uint64_t> hits{0}, misses{0};

private:
    void drop_pending(uint64_t key);

    std::mutex mutex_;
    std::unordered_map<uint64_t, std::vector<uint8_t>> pending_;
    std::atomic<size_t> pending_bytes_{0};  // This is what the pending entries would add to a pack.
};

}  // namespace feedline::seek
