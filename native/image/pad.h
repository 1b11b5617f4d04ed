// Pads as np.pad does, but computes only the wanted part of the result.
#pragma once

#include "image/geometry.h"

namespace feedline {

// Returns the part of an image of `size` that the `wanted` part of the padded one shows. It is never empty.
Box pad_support(const Pad& pad, Size size, Box wanted);

// `source` must hold the part that pad_support() returns.
Planes padded(const Planes& source, const Pad& pad, Size size, Box wanted, int channels, Buffer<uint8_t>& buffer);

}  // namespace feedline
