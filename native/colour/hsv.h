// Converts three planes between RGB and Pillow's HSV. runs.h has the rules for sources and targets.
#pragma once

#include "image/planes.h"

namespace feedline::colour {

void rgb_to_hsv(const Planes& source, const Planes& target);
void hsv_to_rgb(const Planes& source, const Planes& target);

// Goes to HSV, adds `shift` to the hue modulo 256, and comes back. The trip loses detail even when `shift` is zero.
void shift_hue(const Planes& source, uint8_t shift, const Planes& target);

}  // namespace feedline::colour
