// Merges packs into one, a few megabytes at a time and in a fixed amount of memory.
#pragma once

#include <deque>

#include "seek/pack.h"

namespace feedline::seek {

// Errors in reading and writing are thrown as std::system_error. One thread may use a merger at a time.
class Merger {
public:
    // Writes to the empty file that `descriptor` is open on. Of two entries with one key, the later pack's is kept.
    Merger(const std::vector<std::string>& paths, int descriptor);
    Merger(const Merger&) = delete;

    // Only the loaded packs are in the result.
    std::vector<PackState> states() const;
    // Does some of the work, and returns false once the result is complete.
    bool advance();

private:
    // Reads a part of a file through a buffer, which suits reads that mostly follow one another.
    struct Window {
        std::vector<uint8_t> bytes;
        size_t start = 0;

        Bytes read(const File& file, Place place);
    };

    struct Input {
        explicit Input(const std::string& path, std::vector<Listing> unused = {}) : pack(path, unused), file(path) {}

        const Pack pack;
        const File file;
        Window listings, entries;
        size_t next = 0, copied_bytes = 0;
        Listing current{};
    };

    struct Output {
        std::vector<uint8_t> bytes;
        size_t start = 0;

        void append(Bytes more) { bytes.insert(bytes.end(), more.data, more.data + more.size); }
        size_t end() const { return start + bytes.size(); }
        void flush(int descriptor);
    };

    void queue_next(size_t number);
    void copy_current(Input& input);

    const int descriptor_;
    std::deque<Input> inputs_;
    // Each input's next key is in this heap, with the smallest key and then the latest input on top.
    std::vector<std::pair<uint64_t, size_t>> heap_;
    Output directory_, entries_;
    size_t count_ = 0;
    uint64_t last_key_ = 0;
};

}  // namespace feedline::seek
