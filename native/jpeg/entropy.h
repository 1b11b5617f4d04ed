// Reads the coefficients of a rectangle of MCUs from the scan, many segments at a time.
#pragma once

#include "jpeg/codebook.h"
#include "jpeg/segments.h"

namespace feedline::jpeg {

void read_segments(const Scan& scan, const Codebook& codebook, Segments& segments);

#ifdef FEEDLINE_AVX512
// Returns false, with nothing done, for work that read_segments() does better.
FEEDLINE_AVX512 bool read_segments_avx512(const Frame& frame, const Scan& scan, const Codebook& codebook,
                                          Segments& segments, Buffer<int16_t>& scratch);
#endif

}  // namespace feedline::jpeg
