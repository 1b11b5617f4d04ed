// Applies an affine transform with exactly the results of Pillow's Image.transform, for the filters where that is slow.
#pragma once

#include "image/geometry.h"

namespace feedline {

struct Warp {
    std::array<double, 6> matrix;  // This maps a point of the result to a point of the source.
    Filter filter;
    std::array<uint8_t, 3> fill;
};

// Returns false if a coordinate would not be finite, or would not fit an int.
bool can_warp(Size size, const Warp& how);

// Both images have `size`, and 1 or 3 interleaved channels.
void warp(const uint8_t* source, Size size, int channels, const Warp& how, uint8_t* target);

}  // namespace feedline
