#include "jpeg/idct.h"

#include <algorithm>

#include "image/planes.h"

namespace feedline::jpeg {
namespace {

// Eight transforms side by side, which compilers turn into vector code. No sum of 16-bit inputs passes 31 bits.
template <int Shift>
FEEDLINE_INLINE void transform(const int16_t (&in)[8][8], int16_t (&out)[8][8]) {
    for (int lane = 0; lane < 8; ++lane) {
        const int sum = (in[0][lane] + in[4][lane]) * kUnit + (1 << (Shift - 1));
        const int difference = (in[0][lane] - in[4][lane]) * kUnit + (1 << (Shift - 1));
        const int outer = in[2][lane] * kEvenWeights[0][0] + in[6][lane] * kEvenWeights[0][1];
        const int inner = in[2][lane] * kEvenWeights[1][0] + in[6][lane] * kEvenWeights[1][1];
        const int even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
#pragma GCC unroll 4
        for (int index = 0; index < 4; ++index) {
            const int (&weights)[4] = kOddWeights[index];
            const int odd = in[1][lane] * weights[0] + in[3][lane] * weights[1] + in[5][lane] * weights[2] +
                            in[7][lane] * weights[3];
            out[index][lane] = std::min(std::max((even[index] + odd) >> Shift, INT16_MIN), INT16_MAX);
            out[7 - index][lane] = std::min(std::max((even[index] - odd) >> Shift, INT16_MIN), INT16_MAX);
        }
    }
}

bool inverse_dct_portable(const Block& block) {
    int16_t scaled[64], in[8][8], out[8][8];
    for (int place = 0; place < 64; ++place) {
        const int16_t limit = block.quantiser->limits[place];
        scaled[place] =
            std::min(std::max(block.coefficients[place], int16_t(-limit)), limit) * block.quantiser->steps[place];
    }
#pragma GCC unroll 8
    for (int row = 0; row < 8; ++row) {
        for (int place = 0; place < 8; ++place) in[row][place] = scaled[place_of(row, 0) + 2 * place];
    }
    transform<kColumnShift>(in, out);
#pragma GCC unroll 8
    for (int column = 0; column < 8; ++column) {
        for (int row = 0; row < 8; ++row) in[column][row] = out[row][kPlaceOfFrequency[column]];
    }
    transform<kRowShift>(in, out);
    uint16_t seen = 0;
    uint8_t samples[8][8];
    for (int column = 0; column < 8; ++column) {
        for (int row = 0; row < 8; ++row) {
            seen |= out[column][row] + kSampleRange;
            samples[column][row] = std::min<int16_t>(std::max<int16_t>(out[column][row], -128), 127) + 128;
        }
    }
    uint8_t* target = block.samples;
    const ptrdiff_t stride = block.stride;
    for (int row = 0; row < 8; ++row, target += stride) {
        for (int column = 0; column < 8; ++column) target[column] = samples[column][row];
    }
    return seen < 2 * kSampleRange;
}

}  // namespace

void Quantiser::set(const std::array<uint16_t, 64>& zigzag_steps) {
    for (int k = 0; k < 64; ++k) steps[kPlaceOfCoefficient[k]] = zigzag_steps[k];
    for (int place = 0; place < 64; ++place) limits[place] = INT16_MAX / std::max<int>(steps[place], 1);
}

bool inverse_dct(const Block* blocks, int count) {
#ifdef FEEDLINE_AVX2
    if (use_avx2()) return inverse_dct_avx2(blocks, count);
#endif
    return std::all_of(blocks, blocks + count, inverse_dct_portable);
}

}  // namespace feedline::jpeg
