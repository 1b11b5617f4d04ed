#include "jpeg/idct.h"

#include <algorithm>
#include <cstring>

#include "transpose.h"

namespace feedline::jpeg {
namespace {

FEEDLINE_INLINE int16_t saturated(int value) {
    return std::min(std::max(value, INT16_MIN), INT16_MAX);
}

// Runs eight transforms side by side, which compilers turn into vector code. No sum of 16-bit inputs passes 31 bits.
// Frequency f of each is in row kPlaceOfFrequency[f] of `in`.
template <int Shift>
FEEDLINE_INLINE void transform(const int16_t (&in)[64], int16_t (&out)[64]) {
#pragma GCC unroll 1
    for (int lane = 0; lane < 8; ++lane) {
        const auto at = [&](int frequency) { return in[8 * kPlaceOfFrequency[frequency] + lane]; };
        const int sum = at(0) * kUnit + at(4) * kUnit + (1 << (Shift - 1));
        const int difference = at(0) * kUnit - at(4) * kUnit + (1 << (Shift - 1));
        const int outer = at(2) * kEvenWeights[0][0] + at(6) * kEvenWeights[0][1];
        const int inner = at(2) * kEvenWeights[1][0] + at(6) * kEvenWeights[1][1];
        const int even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
#pragma GCC unroll 4
        for (int index = 0; index < 4; ++index) {
            const int (&weights)[4] = kOddWeights[index];
            const int odd = at(1) * weights[0] + at(3) * weights[1] + at(5) * weights[2] + at(7) * weights[3];
            out[8 * index + lane] = saturated((even[index] + odd) >> Shift);
            out[8 * (7 - index) + lane] = saturated((even[index] - odd) >> Shift);
        }
    }
}

bool inverse_dct_portable(const Block& block) {
    int16_t first[64], second[64];
    for (int place = 0; place < 64; ++place) {
        const int16_t limit = block.quantiser->limits[place];
        const int16_t limited = std::min(std::max(block.coefficients[place], int16_t(-limit)), limit);
        first[place] = limited * block.quantiser->steps[place];
    }
#pragma GCC unroll 4
    for (int pair = 0; pair < 64; pair += 16) {
#pragma GCC unroll 1
        for (int column = 0; column < 8; ++column) {
            second[pair + column] = first[pair + 2 * column];
            second[pair + 8 + column] = first[pair + 2 * column + 1];
        }
    }
    transform<kColumnShift>(second, first);
    transpose(first, second);
    transform<kRowShift>(second, first);
    transpose(first, second);
    uint16_t seen = 0;
    uint8_t samples[64];
    for (int index = 0; index < 64; ++index) {
        seen |= second[index] + kSampleRange;
        samples[index] = std::min<int16_t>(std::max<int16_t>(second[index], -128), 127) + 128;
    }
    for (int row = 0; row < 8; ++row) std::memcpy(block.samples + row * block.stride, samples + 8 * row, 8);
    return seen < 2 * kSampleRange;
}

}  // namespace

void Quantiser::set(const std::array<uint16_t, 64>& zigzag_steps) {
    for (int k = 0; k < 64; ++k) steps[kPlaceOfCoefficient[k]] = zigzag_steps[k];
    for (int place = 0; place < 64; ++place) limits[place] = INT16_MAX / std::max<int>(steps[place], 1);
}

bool inverse_dct(const Block* blocks, int count) {
#ifdef FEEDLINE_AVX2
    if (use_avx512()) return inverse_dct_avx512(blocks, count);
    if (use_avx2()) return inverse_dct_avx2(blocks, count);
#endif
#ifdef FEEDLINE_NEON
    if (use_neon()) return inverse_dct_neon(blocks, count);
#endif
    return std::all_of(blocks, blocks + count, inverse_dct_portable);
}

}  // namespace feedline::jpeg
