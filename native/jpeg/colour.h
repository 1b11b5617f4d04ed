// Converts subsampled YCbCr to RGB, a row at a time and with Pillow's rounding.
#pragma once

#include "buffer.h"

namespace feedline::jpeg {

// Points at the two rows of chroma samples that an output row lies between.
struct ChromaRows {
    const uint8_t* nearer;
    const uint8_t* farther;  // This is null without vertical subsampling.
};

// Writes two values for each of `count` samples, from that sample and its neighbours. The samples just before and just
// after are read too, and `count` is rounded up to a multiple of 32.
void upsample(ChromaRows rows, int count, uint8_t* target);

// This may read and write up to 63 values past `count`.
void to_rgb(const uint8_t* luma, const uint8_t* blue_chroma, const uint8_t* red_chroma, int count, uint8_t* red,
            uint8_t* green, uint8_t* blue);

}  // namespace feedline::jpeg
