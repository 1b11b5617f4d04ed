// Decodes a rectangle of MCUs to samples, starting each row from a seek point.
#pragma once

#include "jpeg/codebook.h"
#include "jpeg/lanes.h"

namespace feedline::jpeg {

// points[i] is where MCU i * spacing starts. Wrong points give wrong pixels, but touch no wrong memory.
struct SeekIndex {
    const SeekPoint* points = nullptr;
    int spacing = 1;
};

// Holds the samples of a rectangle of MCUs.
struct Samples {
    Box mcus;
    Planes luma, chroma;
};

// Fills `samples`, apart from luma blocks that lie outside `pixels`.
bool decode_mcus(const Frame& frame, const Scan& scan, const Codebook& codebook, SeekIndex index, Box pixels,
                 const Samples& samples);

}  // namespace feedline::jpeg
