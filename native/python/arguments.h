// Checks the arguments that several bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <stdexcept>

#include "image/geometry.h"

namespace feedline {

using PlanesArray = nanobind::ndarray<const uint8_t, nanobind::ndim<3>, nanobind::device::cpu>;

// Raises ValueError.
template <class... Values>
[[noreturn]] void refuse(const char* message, Values... values) {
    throw std::invalid_argument(nanobind::str(message).format(values...).c_str());
}

inline Size checked_size(size_t width, size_t height) {
    if (std::min(width, height) < 1 || std::max(width, height) > kLongestSide)
        refuse("an image's sides must be from 1 to 2**24 pixels, not {} by {}", width, height);
    return {int(width), int(height)};
}

// Takes Pillow's number for a filter.
inline Filter warp_filter(int64_t resample) {
    if (resample == 0) return Filter::kNearest;
    if (resample != 2 && resample != 3) refuse("a warp's filter must be 0, 2 or 3, not {}", resample);
    return resample == 2 ? Filter::kBilinear : Filter::kBicubic;
}

// The result must only be read, and it has no slack after its last row.
inline Planes view(const PlanesArray& array) {
    const size_t channels = array.shape(0);
    if (channels != 1 && channels != 3) refuse("an image must have 1 or 3 channels, not {}", channels);
    const auto [width, height] = checked_size(array.shape(2), array.shape(1));
    if (width > 1 && array.stride(2) != 1) refuse("the stride along a row must be 1, not {}", array.stride(2));
    // A single plane stands for every channel.
    const ptrdiff_t channel_stride = channels > 1 ? array.stride(0) : 0;
    return {const_cast<uint8_t*>(array.data()), int(channels), width, height, array.stride(1), channel_stride};
}

}  // namespace feedline
