// Walks a whole scan without decoding it, to check it and to find where each MCU starts.
#pragma once

#include "jpeg/codebook.h"
#include "jpeg/lanes.h"

namespace feedline::jpeg {

// Fills one point for each MCU. Returns false unless every code is valid and the MCUs fill the scan exactly.
bool walk(const Frame& frame, const Scan& scan, Codebook& codebook, SeekPoint* points, Buffer<SeekPoint>& scratch);

}  // namespace feedline::jpeg
