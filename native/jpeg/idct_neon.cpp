#include "jpeg/idct.h"

#ifdef FEEDLINE_NEON
#include <arm_neon.h>

namespace feedline::jpeg {
namespace {

// Multiplies take their weight from a lane of a register, so that all sixteen need only two.
constexpr int16_t kLaneWeights[16] = {
    kOddWeights[0][0],  kOddWeights[0][1],  kOddWeights[0][2], kOddWeights[0][3], kOddWeights[1][1],
    kOddWeights[1][2],  kOddWeights[1][3],  kOddWeights[2][2], kOddWeights[3][3], kUnit,
    kEvenWeights[0][0], kEvenWeights[0][1], kEvenWeights[1][1]};

constexpr int lane_of(int weight) {
    int lane = 0;
    while (kLaneWeights[lane] != weight) ++lane;
    return lane;
}

// Holds 32-bit values for eight transforms.
struct Wide {
    int32x4_t low, high;

    Wide operator+(Wide other) const { return {low + other.low, high + other.high}; }
    Wide operator-(Wide other) const { return {low - other.low, high - other.high}; }
};

// Returns the sum of `values`, each times its weight.
template <int Weight, int... Weights, class... Values>
FEEDLINE_INLINE Wide weighted(int16x8x2_t weights, int16x8_t value, Values... values) {
    constexpr int lane = lane_of(Weight);
    const int16x8_t eight = weights.val[lane / 8];
    if constexpr (sizeof...(Weights) == 0) {
        return {vmull_laneq_s16(vget_low_s16(value), eight, lane % 8), vmull_high_laneq_s16(value, eight, lane % 8)};
    } else {
        const Wide rest = weighted<Weights...>(weights, values...);
        return {vmlal_laneq_s16(rest.low, vget_low_s16(value), eight, lane % 8),
                vmlal_high_laneq_s16(rest.high, value, eight, lane % 8)};
    }
}

// The rows' results are left 4 times too large, which the caller rounds away.
template <int Index, bool Columns>
FEEDLINE_INLINE void butterfly(int16x8x2_t weights, Wide even, const int16x8_t (&in)[8], int16x8_t (&out)[8]) {
    const Wide odd =
        weighted<kOddWeights[Index][0], kOddWeights[Index][1], kOddWeights[Index][2], kOddWeights[Index][3]>(
            weights, in[4], in[5], in[6], in[7]);
    if constexpr (Columns) {
        const Wide sum = even + odd, difference = even - odd;
        out[Index] = vqrshrn_high_n_s32(vqrshrn_n_s32(sum.low, kColumnShift), sum.high, kColumnShift);
        out[7 - Index] = vqrshrn_high_n_s32(vqrshrn_n_s32(difference.low, kColumnShift), difference.high, kColumnShift);
    } else {
        out[Index] = vaddhn_high_s32(vaddhn_s32(even.low, odd.low), even.high, odd.high);
        out[7 - Index] = vsubhn_high_s32(vsubhn_s32(even.low, odd.low), even.high, odd.high);
    }
}

// Runs eight transforms side by side. The frequencies are in the order of their places.
template <bool Columns>
FEEDLINE_INLINE void transform_eight(int16x8x2_t weights, const int16x8_t (&in)[8], int16x8_t (&out)[8]) {
    const Wide first = weighted<kUnit>(weights, in[0]), second = weighted<kUnit>(weights, in[1]);
    const Wide sum = first + second, difference = first - second;
    const Wide outer = weighted<kEvenWeights[0][0], kEvenWeights[0][1]>(weights, in[2], in[3]);
    const Wide inner = weighted<kEvenWeights[1][0], kEvenWeights[1][1]>(weights, in[2], in[3]);
    butterfly<0, Columns>(weights, sum + outer, in, out);
    butterfly<3, Columns>(weights, sum - outer, in, out);
    butterfly<1, Columns>(weights, difference + inner, in, out);
    butterfly<2, Columns>(weights, difference - inner, in, out);
}

FEEDLINE_INLINE void riffle_rows(const int16x8_t (&in)[8], int16x8_t (&out)[8]) {
#pragma GCC unroll 4
    for (int row = 0; row < 4; ++row)
        out[2 * row] = vzip1q_s16(in[row], in[row + 4]), out[2 * row + 1] = vzip2q_s16(in[row], in[row + 4]);
}

FEEDLINE_INLINE void riffle_rows(const uint8x16_t (&in)[4], uint8x16_t (&out)[4]) {
#pragma GCC unroll 2
    for (int row = 0; row < 2; ++row)
        out[2 * row] = vzip1q_u8(in[row], in[row + 2]), out[2 * row + 1] = vzip2q_u8(in[row], in[row + 2]);
}

FEEDLINE_INLINE int16x8_t dequantised(const Block& block, int place) {
    const int16x8_t limits = vld1q_s16(block.quantiser->limits + place);
    return vmaxq_s16(vminq_s16(vld1q_s16(block.coefficients + place), limits), -limits) *
           vld1q_s16(block.quantiser->steps + place);
}

}  // namespace

bool inverse_dct_neon(const Block* blocks, int count) {
    constexpr int kExtraBits = kRowShift - 16;
    const int16x8x2_t weights = vld1q_s16_x2(kLaneWeights);
    int16x8_t least = vdupq_n_s16(0), most = least;
    for (int number = 0; number < count; ++number) {
        const Block block = blocks[number];
        int16x8_t in[8], out[8];
#pragma GCC unroll 4
        for (int pair = 0; pair < 4; ++pair) {
            const int16x8_t left = dequantised(block, 16 * pair), right = dequantised(block, 16 * pair + 8);
            in[2 * pair] = vuzp1q_s16(left, right), in[2 * pair + 1] = vuzp2q_s16(left, right);
        }
        transform_eight<true>(weights, in, out);
        riffle_rows(out, in), riffle_rows(in, out), riffle_rows(out, in);
        transform_eight<false>(weights, in, out);
        uint8x16_t columns[4], rows[4];
#pragma GCC unroll 4
        for (int pair = 0; pair < 4; ++pair) {
            const int16x8_t left = out[2 * pair], right = out[2 * pair + 1];
            least = vminq_s16(least, vminq_s16(left, right)), most = vmaxq_s16(most, vmaxq_s16(left, right));
            const int8x16_t centred = vqrshrn_high_n_s16(vqrshrn_n_s16(left, kExtraBits), right, kExtraBits);
            columns[pair] = vreinterpretq_u8_s8(centred) ^ vdupq_n_u8(128);
        }
        riffle_rows(columns, rows), riffle_rows(rows, columns), riffle_rows(columns, rows);
#pragma GCC unroll 4
        for (int pair = 0; pair < 4; ++pair) {
            vst1_u8(block.samples + 2 * pair * block.stride, vget_low_u8(rows[pair]));
            vst1_u8(block.samples + (2 * pair + 1) * block.stride, vget_high_u8(rows[pair]));
        }
    }
    return vminvq_s16(vrshrq_n_s16(least, kExtraBits)) >= -kSampleRange &&
           vmaxvq_s16(vrshrq_n_s16(most, kExtraBits)) < kSampleRange;
}

}  // namespace feedline::jpeg
#endif
