// Reads a pack: a header, a directory that is sorted by key, and the entries. See docs/internals/index-formats.md.
//
// A pack is searched where it lies, so all processes of a node share the one copy in the page cache. It is read and not
// mapped, because a mapping raises SIGBUS once another node of a network file system has merged and deleted the file.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "buffer.h"
#include "file.h"

namespace feedline::seek {

// The two formats differ only in these numbers, and in what the header's checksum covers.
struct Format {
    uint64_t magic;
    int offset_bits;
};
constexpr Format kFresh{0x31304B4545534C46, 32};   // These bytes spell "FLSEEK01".
constexpr Format kMerged{0x32304B4545534C46, 40};  // These spell "FLSEEK02".

constexpr size_t kLargestEntry = (1 << 24) - 1;
constexpr size_t kLargestFreshPack = 64 << 20;
// A longer directory is never read as a whole.
constexpr size_t kMostListingsRead = 1 << 17;

struct Header {
    uint64_t magic, count, checksum;
};

struct Listing {
    uint64_t key;
    uint64_t place;  // The low bits hold the entry's offset, and the others its size.
};

struct Place {
    size_t offset, size;
};

uint64_t fresh_checksum(const std::vector<Listing>& directory);
uint64_t merged_checksum(size_t count, size_t file_size);

enum class PackState { kLoaded, kUnreadable, kDamaged };

// Nothing in the file is trusted. Many threads may use one pack at the same time.
class Pack {
public:
    // `directory` receives the listings if they were read, which those of a pack that Feedline has just written are.
    Pack(const std::string& path, std::vector<Listing>& directory);
    ~Pack();

    PackState state() const { return state_; }
    const std::string& path() const { return path_; }
    size_t count() const { return count_; }
    size_t file_size() const { return file_size_; }

    // Returns nothing if the listing points outside the file.
    std::optional<Place> place_of(const Listing& listing) const;
    // Returns false unless an entry is filed under `key` and can be read. The caller must check it.
    bool fetch(uint64_t key, std::vector<uint8_t>& entry) const;

private:
    PackState load(std::vector<Listing>& directory);
    std::optional<Listing> search(const File& file, uint64_t key) const;

    const std::string path_;
    // A process keeps only so many descriptors and directories, so either of these may be empty.
    std::unique_ptr<File> file_;
    std::vector<Listing> directory_;
    size_t count_ = 0, file_size_ = 0;
    int offset_bits_ = 0;
    PackState state_;
};

}  // namespace feedline::seek
