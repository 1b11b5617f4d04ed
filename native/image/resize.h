// Resizes as Pillow does, in two passes with the width first, but computes only the wanted part of the result.
#pragma once

#include "cpu.h"
#include "image/taps.h"

namespace feedline {

// The rows of a pass's target are a multiple of this many bytes apart, and the pass may write to all of those bytes.
constexpr int kRowAlignment = 32;

#ifdef FEEDLINE_AVX2
// Runs the horizontal pass, with its weights in the order in which AVX2 wants them.
class AcrossAvx2 {
public:
    void prepare(const Taps& taps);
    FEEDLINE_AVX2 void run(const Taps& taps, const Planes& source, const Planes& target) const;

private:
    bool in_groups_ = false;
    Buffer<int16_t> weights_;
};

FEEDLINE_AVX2 void resize_down_avx2(const Taps& taps, const Planes& source, const Planes& target);
#endif

class Resizer {
public:
    // `source` must hold the support of both axes. The result is in `buffer`, unless neither axis changes.
    Planes resize(Source& source, const Axis& x, const Axis& y, Buffer<uint8_t>& buffer);

private:
    Planes resize_across(Source& source, const Axis& x, int height, Buffer<uint8_t>& buffer);
    Planes resize_down(const Planes& source, const Axis& y, Buffer<uint8_t>& buffer);

    Taps taps_;
    Buffer<uint8_t> strip_, columns_, between_passes_;
#ifdef FEEDLINE_AVX2
    AcrossAvx2 across_avx2_;
#endif
};

}  // namespace feedline
