// Borders as np.pad draws them, for just the wanted part of the result.
#pragma once

#include "image/geometry.h"

namespace feedline {

// The part of an image of `size` that the `wanted` part of the padded one shows. Never empty.
Box pad_support(const Pad& pad, Size size, Box wanted);

// `source` holds that support.
Planes padded(const Planes& source, const Pad& pad, Size size, Box wanted, int channels, Buffer<uint8_t>& buffer);

}  // namespace feedline
