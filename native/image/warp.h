// Applies an affine transform with exactly the results of Pillow's Image.transform.
#pragma once

#include "image/geometry.h"

namespace feedline {

struct Warp {
    std::array<double, 6> matrix;  // This maps a point of the result to a point of the source.
    Filter filter;                 // This is nearest, bilinear or bicubic.
    std::array<uint8_t, 3> fill;
};

// Returns false if a coordinate would not be finite, or if it or the image is too large for the arithmetic.
bool can_warp(Size size, const Warp& how);

// The target has the size and the channels of the source, and must not overlap it. Neither needs slack.
void warp(const Planes& source, const Warp& how, const Planes& target, Buffer<uint8_t>& scratch);

}  // namespace feedline
