// Turns a block's coefficients into its samples, in the same integer arithmetic as Pillow's decoder.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cpu.h"

namespace feedline::jpeg {

// Coefficients are stored in the order in which vector code multiplies them, which takes the frequencies in pairs.
// The pairs are (0, 4), (2, 6), (1, 3) and (5, 7).
constexpr std::array<int, 8> kPlaceOfFrequency = {0, 4, 2, 5, 1, 6, 3, 7};

constexpr int place_of(int row, int column) {
    return kPlaceOfFrequency[row] / 2 * 16 + kPlaceOfFrequency[column] * 2 + kPlaceOfFrequency[row] % 2;
}

// This is indexed by a coefficient's position in the zigzag order.
constexpr std::array<uint8_t, 64> kPlaceOfCoefficient = [] {
    std::array<uint8_t, 64> places{};
    int k = 0;
    for (int diagonal = 0; diagonal < 15; ++diagonal) {
        for (int step = 0; step <= diagonal; ++step) {
            const int row = diagonal % 2 ? step : diagonal - step, column = diagonal - row;
            if (row < 8 && column < 8) places[k++] = place_of(row, column);
        }
    }
    return places;
}();

// The weights are cosines in 13-bit fixed point, with the rounding that the standard factorisation gives them.
constexpr int kUnit = 8192;
constexpr int kEvenWeights[2][2] = {{10703, 4433}, {4433, -10704}};  // These weigh frequencies 2 and 6.
// These weigh frequencies 1, 3, 5 and 7.
constexpr int kOddWeights[4][4] = {
    {11363, 9633, 6437, 2260}, {9633, -2259, -11362, -6436}, {6437, -11362, 2261, 9633}, {2260, -6436, 9633, -11363}};
constexpr int kColumnShift = 11, kRowShift = 18;

// Pillow's own code paths disagree on samples outside [-kSampleRange, kSampleRange), so such files are declined.
// Whatever saturates on the way is far too large to come back into this range.
constexpr int kSampleRange = 512;

struct alignas(64) Quantiser {
    int16_t steps[64];
    int16_t limits[64];  // Each is the largest coefficient whose product with its step fits 16 bits.

    void set(const std::array<uint16_t, 64>& zigzag_steps);
};

struct Block {
    const int16_t* coefficients;  // These must be aligned like a Quantiser.
    const Quantiser* quantiser;
    uint8_t* samples;
    ptrdiff_t stride;
};

// Returns false if a sample is out of range.
bool inverse_dct(const Block* blocks, int count);
#ifdef FEEDLINE_AVX2
FEEDLINE_AVX2 bool inverse_dct_avx2(const Block* blocks, int count);
FEEDLINE_AVX512 bool inverse_dct_avx512(const Block* blocks, int count);
#endif
#ifdef FEEDLINE_NEON
bool inverse_dct_neon(const Block* blocks, int count);
#endif

}  // namespace feedline::jpeg
