// Erases random boxes of a finished sample. It repeats feedline/image/augment/erasing.py, draw for draw.
#pragma once

#include "augment/floats.h"
#include "image/output.h"

namespace feedline::augment {

// Noise takes its angle from this many directions.
constexpr size_t kDirections = 1 << 12;

struct Erasing {
    enum class Fill { kNoisePerPixel, kNoisePerChannel, kColour };

    double probability;
    std::array<double, 2> area, log_aspect;
    std::array<int, 2> count;
    Fill fill;
    std::array<uint64_t, 3> colour;  // These are each channel's bits.
    uint64_t stream;
};

struct Eraser {
    std::vector<Erasing> erasings;
    size_t item_size = 1;
    // Only noise needs these two. The cosines of all directions come first, and then their sines.
    Dtype dtype = Dtype::kFloat32;
    std::vector<double> directions;

    // Returns false to decline the sample, which may then be partly erased.
    bool erase(const Target& sample, Size size, uint64_t key) const;
};

}  // namespace feedline::augment
