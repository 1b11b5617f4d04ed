// Reads a JPEG's header and lifts its scan out of the file. Anything unusual is declined, and left to Pillow.
#pragma once

#include <array>
#include <vector>

#include "buffer.h"
#include "image/planes.h"

namespace feedline::jpeg {

// Bit positions in the scan must fit 32 bits.
constexpr size_t kLargestFile = 256 << 20;

struct Component {
    std::array<uint16_t, 64> quantisation;  // The steps are in zigzag order.
    Bytes dc_code, ac_code;                 // Each is 16 counts, and then as many symbols as they add up to.
};

struct Metadata {
    Bytes exif;  // This is the last EXIF segment, without its name.
    int exif_count = 0;
    bool xmp_has_orientation = false;
};

// An MCU (minimum coded unit) is the group of 8x8 blocks that covers one tile of the image in every component.
struct Frame {
    Size size;
    int component_count = 0;             // This is 1 for grey and 3 for YCbCr.
    int luma_across = 1, luma_down = 1;  // These count the luma blocks in an MCU. Chroma always has one.
    int mcus_across = 0, mcus_down = 0;
    int restart_interval = 0;  // This counts MCUs. It covers all of them when the file has no restarts.
    std::array<Component, 3> components;
    Metadata metadata;
    Bytes rest;  // This is the rest of the file, from the first byte of the scan.

    int luma_blocks() const { return luma_across * luma_down; }
    int blocks_per_mcu() const { return luma_blocks() + component_count - 1; }
    int mcu_count() const { return mcus_across * mcus_down; }
    int component_of(int block_in_mcu) const { return std::max(block_in_mcu - luma_blocks() + 1, 0); }
};

inline bool has_signature(Bytes file) {
    return file.starts_with("\xFF\xD8");
}

bool read_frame(Bytes file, Frame& frame);

// Holds the entropy-coded bits, without stuffing and restart markers.
class Scan {
public:
    // This many zeros follow the end, so that a reader needs to check its position only now and then.
    static constexpr size_t kPadding = 8192;

    bool read(const Frame& frame);

    const uint8_t* data() const { return bytes_.data(); }
    uint32_t bit_count() const { return interval_ends_.back(); }
    // Returns the bit at which each restart interval ends and the next begins.
    const std::vector<uint32_t>& interval_ends() const { return interval_ends_; }

private:
    Buffer<uint8_t> bytes_;
    std::vector<uint32_t> interval_ends_;
};

// Returns at least 57 bits from position `bit` on, at the top of the word.
inline uint64_t peek(const uint8_t* data, uint32_t bit) {
    return __builtin_bswap64(load<uint64_t>(data + bit / 8)) << bit % 8;
}

}  // namespace feedline::jpeg
