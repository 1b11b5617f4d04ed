// Blends images as Image.blend and ImageEnhance do. runs.h has the rules for sources and targets.
#pragma once

#include "image/planes.h"

namespace feedline::colour {

// Up to this size, either way, a factor cannot take a blended level outside the range of an int.
constexpr float kLargestFactor = 1e6;

void blend(const Planes& first, const Planes& second, float factor, const Planes& target);

// These blend from black, from the rounded mean of the grey image, and from the grey image.
void adjust_brightness(const Planes& source, float factor, const Planes& target);
void adjust_contrast(const Planes& source, float factor, const Planes& target);
void adjust_saturation(const Planes& source, float factor, const Planes& target);

// The target has one channel.
void to_grey(const Planes& source, const Planes& target);

}  // namespace feedline::colour
