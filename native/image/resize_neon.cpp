// A table lookup picks four pixels and widens them to 32 bits in one step, so that the weights need no splitting.
#include "image/resize.h"

#ifdef FEEDLINE_NEON
#include <arm_neon.h>

namespace feedline {
namespace {

constexpr int kNeonGroup = 4;  // A vector holds this many outputs, which take their inputs from 16 consecutive bytes.

// Returns the 32 bits of indices that pick one byte. An index past the table gives zero.
constexpr uint32_t picking(int byte) {
    return 0xFFFFFF00 + byte;
}

FEEDLINE_INLINE int32x4_t picked(uint8x16_t bytes, uint32x4_t indices) {
    return vreinterpretq_s32_u8(vqtbl1q_u8(bytes, vreinterpretq_u8_u32(indices)));
}

FEEDLINE_INLINE int32x4_t quarter_of(uint8x16_t bytes, int quarter) {
    const int first = 4 * quarter;
    return picked(bytes, uint32x4_t{picking(first), picking(first + 1), picking(first + 2), picking(first + 3)});
}

// Rounding the high half of a sum gives the same as rounding all of it.
FEEDLINE_INLINE uint8x16_t rounded_bytes(const int32x4_t (&sums)[4]) {
    const int16x8_t left = vuzp2q_s16(vreinterpretq_s16_s32(sums[0]), vreinterpretq_s16_s32(sums[1]));
    const int16x8_t right = vuzp2q_s16(vreinterpretq_s16_s32(sums[2]), vreinterpretq_s16_s32(sums[3]));
    return vqrshrun_high_n_s16(vqrshrun_n_s16(left, kWeightBits - 16), right, kWeightBits - 16);
}

// A group's weights are a vector of indices that pick each output's first input, and then a vector for each tap.
template <int KnownWidth>
void across_by_groups(const Taps& taps, int any_width, const int32_t* group, const FourRows rows) {
    const int width = KnownWidth ? KnownWidth : any_width, outputs = taps.outputs();
    for (ptrdiff_t x = 0; x < outputs; x += kNeonGroup, group += kNeonGroup * (1 + width)) {
        const ptrdiff_t first = taps.inputs(x).first;
        uint8x16_t bytes[kRowsAtOnce];
        int32x4_t sums[kRowsAtOnce] = {};
#pragma GCC unroll 4
        for (int row = 0; row < kRowsAtOnce; ++row) bytes[row] = vld1q_u8(rows.source[row] + first);
        uint32x4_t indices = vreinterpretq_u32_s32(vld1q_s32(group));
        for (int tap = 0; tap < width; ++tap, indices += 1) {
            const int32x4_t weights = vld1q_s32(group + kNeonGroup * (1 + tap));
#pragma GCC unroll 4
            for (int row = 0; row < kRowsAtOnce; ++row) sums[row] += picked(bytes[row], indices) * weights;
        }
        const uint32x4_t results = vreinterpretq_u32_u8(rounded_bytes(sums));
#pragma GCC unroll 4
        for (int row = 0; row < kRowsAtOnce; ++row) store<uint32_t>(rows.target[row] + x, results[row]);
    }
}

// Handles a strong reduction one output at a time, with eight taps in two vectors.
void across_by_outputs(const Taps& taps, int width, const int32_t* weights, const FourRows rows) {
    for (int x = 0, outputs = taps.outputs(); x < outputs; ++x, weights += width) {
        const Span inputs = taps.inputs(x);
        int32x4_t sums[kRowsAtOnce] = {};
        for (ptrdiff_t tap = 0; tap < inputs.count; tap += 8) {
            const int32x4_t left = vld1q_s32(weights + tap), right = vld1q_s32(weights + tap + 4);
#pragma GCC unroll 4
            for (int row = 0; row < kRowsAtOnce; ++row) {
                const uint8x16_t bytes = vld1q_u8(rows.source[row] + (inputs.first + tap));
                sums[row] = vmlaq_s32(vmlaq_s32(sums[row], quarter_of(bytes, 0), left), quarter_of(bytes, 1), right);
            }
        }
        const int32x4_t totals = vpaddq_s32(vpaddq_s32(sums[0], sums[1]), vpaddq_s32(sums[2], sums[3]));
        const uint8x16_t results = rounded_bytes({totals, totals, totals, totals});
#pragma GCC unroll 4
        for (int row = 0; row < kRowsAtOnce; ++row) rows.target[row][x] = results[row];
    }
}

template <int KnownHeight>
void down_one_row(const Planes inputs, const int32_t* __restrict weights, const Planes target, int y) {
    const int height = KnownHeight ? KnownHeight : inputs.height;
    for (int channel = 0; channel < target.channels; ++channel) {
        const uint8_t* const first = inputs.row(channel, 0);
        uint8_t* __restrict const results = target.row(channel, y);
        for (ptrdiff_t x = 0; x < target.width; x += 16) {
            int32x4_t sums[4] = {};
            for (int tap = 0; tap < height; ++tap) {
                const uint8x16_t bytes = vld1q_u8(first + tap * inputs.row_stride + x);
#pragma GCC unroll 4
                for (int quarter = 0; quarter < 4; ++quarter)
                    sums[quarter] += quarter_of(bytes, quarter) * weights[tap];
            }
            vst1q_u8(results + x, rounded_bytes(sums));
        }
    }
}

// Each is indexed by the number of taps. The first takes any number, and the others have their loops unrolled.
constexpr std::array kAcrossByGroups = {across_by_groups<0>, across_by_groups<1>, across_by_groups<2>,
                                        across_by_groups<3>, across_by_groups<4>, across_by_groups<5>,
                                        across_by_groups<6>};
constexpr std::array kDownOneRow = {down_one_row<0>, down_one_row<1>, down_one_row<2>, down_one_row<3>,
                                    down_one_row<4>, down_one_row<5>, down_one_row<6>};

}  // namespace

void AcrossNeon::prepare(const Taps& taps) {
    const int outputs = taps.outputs(), padded = round_up(outputs, kNeonGroup);
    width_ = 0, in_groups_ = true;
    for (int x = 0; x < outputs; ++x) {
        width_ = std::max(width_, taps.inputs(x).count);
        in_groups_ = in_groups_ && taps.inputs(x).end() - taps.inputs(x - x % kNeonGroup).first <= 16;
    }
    if (!in_groups_) width_ = round_up(width_, 8);
    const size_t size = size_t(padded) * (1 + width_);
    int32_t* const weights = weights_.reserve(size);
    std::fill_n(weights, size, 0);
    for (int x = 0; x < outputs; ++x) {
        if (!in_groups_) {
            std::copy_n(taps.weights(x), taps.inputs(x).count, weights + size_t(x) * width_);
            continue;
        }
        const int member = x % kNeonGroup;
        int32_t* const place = weights + size_t(x - member) * (1 + width_) + member;
        place[0] = picking(taps.inputs(x).first - taps.inputs(x - member).first);
        for (int tap = 0; tap < width_; ++tap) place[kNeonGroup * (1 + tap)] = taps.weights(x)[tap];
    }
}

void AcrossNeon::run(const Taps& taps, const Planes& source, const Planes& target) const {
    const auto pass =
        !in_groups_ ? across_by_outputs : kAcrossByGroups[size_t(width_) < kAcrossByGroups.size() ? width_ : 0];
    for (int channel = 0; channel < source.channels; ++channel) {
        for (int top = 0; top < source.height; top += kRowsAtOnce)
            pass(taps, width_, weights_.data(), FourRows(source, target, channel, top));
    }
}

void resize_down_neon(const Taps& taps, Span outputs, const Planes& source, const Planes& target) {
    const int top = taps.inputs(outputs.first).first;
    for (int y = outputs.first; y < outputs.end(); ++y) {
        const Planes inputs = source.rows({taps.inputs(y).first - top, taps.inputs(y).count});
        kDownOneRow[size_t(inputs.height) < kDownOneRow.size() ? inputs.height : 0](inputs, taps.weights(y), target, y);
    }
}

}  // namespace feedline
#endif
