// Blurs as ImageFilter.GaussianBlur does. runs.h has the rules for sources and targets.
#pragma once

#include "image/planes.h"

namespace feedline::colour {

// Far beyond this, Pillow's float32 arithmetic overflows.
constexpr float kLargestRadius = 1e6;

// A radius is a standard deviation in pixels, from 0 to kLargestRadius.
void gaussian_blur(const Planes& source, float x_radius, float y_radius, const Planes& target,
                   Buffer<uint16_t>& scratch);

}  // namespace feedline::colour
