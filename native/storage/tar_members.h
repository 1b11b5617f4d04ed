// Finds, reads and checks the members of local shards. It repeats `span` and `read` of sources/tars/samples.py.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "buffer.h"

namespace feedline::storage {

constexpr size_t kPageSamples = 64;  // This repeats sources/tars/format.py.

struct Shard {
    std::string path;
    size_t size;  // The file must still have this size and this time of its last change.
    int64_t changed;
    size_t end, samples;
    bool is_original;  // A copy of the file that was scanned has all of its bytes checked.
};

// The three offsets count from the start of the run's bytes.
struct PlacedMember {
    int64_t headers, data, stop;
    int64_t value, point_bytes;  // These are the index's.
};

// Reads a run of samples into one block of memory. It declines whatever is odd or wrong, without saying why.
class TarRun {
public:
    // A field is the first of its codes that a sample has.
    TarRun(std::vector<std::vector<uint32_t>> fields, size_t largest_member, size_t longest_gap)
        : fields_(std::move(fields)), largest_member_(largest_member), longest_gap_(longest_gap) {}

    // Plans to read the shard's sample `number`, which `page` of the index describes, and writes a row for each field.
    bool add(const Shard& shard, size_t number, Bytes page, PlacedMember* placed);
    size_t size() const { return size_; }
    // Reads the sample that was added as number `sample` into its part of the `size()` bytes.
    bool read(size_t sample, uint8_t* bytes) const;

private:
    struct Range {
        size_t start, stop, place;
    };
    struct Check {
        size_t start, data, stop;
        uint32_t checksum, rest_sum;
    };
    struct Sample {
        const Shard* shard;
        bool is_last;
        std::vector<Range> ranges;
        std::vector<Check> checks;
    };

    const std::vector<std::vector<uint32_t>> fields_;
    const size_t largest_member_, longest_gap_;
    std::vector<Sample> samples_;
    size_t size_ = 0;
};

// Returns the key that `split_name` of sources/tars/headers.py finds in a member's name, unless that name is odd or its
// headers give it in a roundabout way.
std::optional<std::string> plain_key(Bytes headers);

}  // namespace feedline::storage
