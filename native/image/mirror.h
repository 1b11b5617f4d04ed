// Reverses every row.
#pragma once

#include "cpu.h"
#include "image/planes.h"

namespace feedline {

FEEDLINE_INLINE void mirror_rows(const Planes source, const Planes target) {
    for (int channel = 0; channel < source.channels; ++channel) {
        for (int y = 0; y < source.height; ++y) {
            const uint8_t* __restrict const from = source.row(channel, y);
            uint8_t* __restrict const to = target.row(channel, y);
            for (int x = 0; x < source.width; ++x) to[x] = from[source.width - 1 - x];
        }
    }
}

}  // namespace feedline
