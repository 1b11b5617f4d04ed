// Resizes as Pillow does, in one pass for each axis, but computes only the wanted part of the result.
#pragma once

#include "cpu.h"
#include "image/taps.h"

namespace feedline {

// The rows of a pass's target are a multiple of this many bytes apart, and the pass may write to all of those bytes.
constexpr int kRowAlignment = 32;

constexpr int kRowsAtOnce = 4;

// Points at kRowsAtOnce rows. Past the end of the image, the last row is repeated.
struct FourRows {
    const uint8_t* source[kRowsAtOnce];
    uint8_t* target[kRowsAtOnce];

    FourRows(const Planes& from, const Planes& to, int channel, int top) {
        for (int row = 0; row < kRowsAtOnce; ++row) {
            source[row] = from.row(channel, std::min(top + row, from.height - 1));
            target[row] = to.row(channel, std::min(top + row, from.height - 1));
        }
    }
};

#ifdef FEEDLINE_AVX2
// Runs the horizontal pass, with its weights in the order in which AVX2 wants them.
class AcrossAvx2 {
public:
    void prepare(const Taps& taps);
    FEEDLINE_AVX2 void run(const Taps& taps, const Planes& source, const Planes& target) const;

private:
    bool in_groups_ = false;
    int pairs_in_one_read_ = 0;  // This is zero unless 16 bytes hold all taps of four outputs.
    Buffer<int16_t> weights_;
};

// Computes the rows `outputs` of `target`. `source` starts at the first input of the first of them.
FEEDLINE_AVX2 void resize_down_avx2(const Taps& taps, Span outputs, const Planes& source, const Planes& target,
                                    Buffer<uint32_t>& scratch);

// Runs the horizontal pass with AVX-512.
class AcrossAvx512 {
public:
    // Returns false if the reduction is too strong for it.
    bool prepare(const Taps& taps);
    FEEDLINE_AVX512 void run(const Taps& taps, const Planes& source, const Planes& target) const;

private:
    Buffer<uint32_t> weights_;
};

FEEDLINE_AVX512 void resize_down_avx512(const Taps& taps, Span outputs, const Planes& source, const Planes& target,
                                        Buffer<uint32_t>& scratch);
#endif

#ifdef FEEDLINE_NEON
// Runs the horizontal pass with NEON.
class AcrossNeon {
public:
    void prepare(const Taps& taps);
    void run(const Taps& taps, const Planes& source, const Planes& target) const;

private:
    bool in_groups_ = false;
    int width_ = 0;  // This many weights are kept for each output.
    Buffer<int32_t> weights_;
};

void resize_down_neon(const Taps& taps, Span outputs, const Planes& source, const Planes& target);
#endif

class Resizer {
public:
    // `source` must hold the support of both axes. One axis at least must change. The result is in `buffer`.
    Planes resize(Source& source, const Axis& x, const Axis& y, bool height_first, Buffer<uint8_t>& buffer);

private:
    Planes resize_across(Source& source, const Axis& x, int height, Buffer<uint8_t>& buffer);
    Planes resize_down(Source& source, const Axis& y, int width, Buffer<uint8_t>& buffer);

    Taps taps_;
    Buffer<uint8_t> strip_, columns_, between_passes_;
#ifdef FEEDLINE_AVX2
    AcrossAvx2 across_avx2_;
    AcrossAvx512 across_avx512_;
    Buffer<uint32_t> down_weights_;
#endif
#ifdef FEEDLINE_NEON
    AcrossNeon across_neon_;
#endif
};

}  // namespace feedline
