// A vector holds two outputs of eight transforms, one in each half. Both halves have the same inputs.
#include "avx512.h"
#include "buffer.h"
#include "jpeg/idct.h"

#ifdef FEEDLINE_AVX512
namespace feedline::jpeg {
namespace {

// Returns the weight in output `output`, which is one of the first four, of the frequency at `place`.
constexpr int weight_at(int output, int place) {
    if (place >= 4) return kOddWeights[output][place - 4];
    const bool is_outer = output == 0 || output == 3;
    if (place < 2) return place == 0 || is_outer ? kUnit : -kUnit;
    return (output < 2 ? 1 : -1) * kEvenWeights[is_outer ? 0 : 1][place - 2];
}

// Entry [i][p] weighs pair p of the frequencies for outputs 2i and 2i + 1.
constexpr auto kPairWeights = [] {
    std::array<std::array<std::array<int16_t, 32>, 4>, 2> weights{};
    for (int index = 0; index < 8; ++index) {
        weights[index / 4][index % 4] = vector_of<int16_t>(
            [&](int item) { return weight_at(index / 4 * 2 + item / 16, index % 4 * 2 + item % 2); });
    }
    return weights;
}();

// Returns where transform_block() leaves an output of the transform `lane`, among the 64 values of its two vectors.
constexpr int packed_place(int output, int lane) {
    const int mirrored = output < 4 ? output : 7 - output;
    return mirrored / 2 * 32 + mirrored % 2 * 16 + lane / 4 * 8 + output / 4 * 4 + lane % 4;
}

// The columns were transformed in the order of their places, so each pair of them is one 32-bit item.
constexpr auto kPairOfEachRow = [] {
    std::array<std::array<int32_t, 16>, 4> orders{};
    for (int pair = 0; pair < 4; ++pair)
        orders[pair] = vector_of<int32_t>([&](int item) { return packed_place(item % 8, 2 * pair) / 2; });
    return orders;
}();

// Packing to bytes takes eight values from each of the two vectors in turn.
constexpr auto kRowAfterRow = vector_of<uint8_t>([](int sample) {
    const int place = packed_place(sample % 8, sample / 8);
    return place % 32 / 8 * 16 + place / 32 * 8 + place % 8;
});

template <int Shift>
FEEDLINE_AVX512_INLINE void transform_block(const __m512i (&pairs)[4], __m512i (&out)[2]) {
#pragma GCC unroll 2
    for (int index = 0; index < 2; ++index) {
        const auto& weights = kPairWeights[index];
        __m512i even = _mm512_dpwssd_epi32(_mm512_set1_epi32(1 << (Shift - 1)), pairs[0], load_512(&weights[0]));
        even = _mm512_dpwssd_epi32(even, pairs[1], load_512(&weights[1]));
        const __m512i odd =
            _mm512_dpwssd_epi32(_mm512_madd_epi16(pairs[2], load_512(&weights[2])), pairs[3], load_512(&weights[3]));
        out[index] = _mm512_packs_epi32(_mm512_srai_epi32(_mm512_add_epi32(even, odd), Shift),
                                        _mm512_srai_epi32(_mm512_sub_epi32(even, odd), Shift));
    }
}

FEEDLINE_AVX512_INLINE void transform_columns(const Block& block, __m512i (&out)[2]) {
    __m512i pairs[4];
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
        const __m512i limits = load_512(block.quantiser->limits + 32 * half);
        const __m512i limited = _mm512_max_epi16(_mm512_min_epi16(load_512(block.coefficients + 32 * half), limits),
                                                 _mm512_sub_epi16(_mm512_setzero_si512(), limits));
        const __m512i values = _mm512_mullo_epi16(limited, load_512(block.quantiser->steps + 32 * half));
        pairs[2 * half] = _mm512_shuffle_i64x2(values, values, 0x44);
        pairs[2 * half + 1] = _mm512_shuffle_i64x2(values, values, 0xEE);
    }
    transform_block<kColumnShift>(pairs, out);
}

// Returns the samples, and sets a high bit in `largest` if one is out of range.
FEEDLINE_AVX512_INLINE __m512i transform_rows(const __m512i (&in)[2], __m512i& largest) {
    __m512i pairs[4], out[2];
#pragma GCC unroll 4
    for (int pair = 0; pair < 4; ++pair)
        pairs[pair] = _mm512_permutex2var_epi32(in[0], load_512(&kPairOfEachRow[pair]), in[1]);
    transform_block<kRowShift>(pairs, out);
    const __m512i range = _mm512_set1_epi16(kSampleRange);
    largest |= _mm512_add_epi16(out[0], range) | _mm512_add_epi16(out[1], range);
    return _mm512_permutexvar_epi8(load_512(&kRowAfterRow), _mm512_packs_epi16(out[0], out[1])) ^
           _mm512_set1_epi8(-128);
}

}  // namespace

// One block is a long chain of dependent steps. Taking each stage for many blocks lets the processor overlap them.
FEEDLINE_AVX512 bool inverse_dct_avx512(const Block* blocks, int count) {
    constexpr int kAtOnce = 24, kStoredLater = 3;
    __m512i largest = _mm512_setzero_si512(), halfway[kAtOnce][2];
    for (; count > 0; count -= kAtOnce) {
        const int taken = std::min(count, kAtOnce);
        for (int number = 0; number < taken; ++number) transform_columns(blocks[number], halfway[number]);
        for (int number = 0; number < taken + kStoredLater; ++number) {
            if (number < taken) halfway[number][0] = transform_rows(halfway[number], largest);
            if (number < kStoredLater) continue;
            const auto* const rows = reinterpret_cast<const uint8_t*>(halfway[number - kStoredLater]);
            uint8_t* const samples = blocks->samples;
            const ptrdiff_t stride = blocks++->stride;
#pragma GCC unroll 8
            for (int row = 0; row < 8; ++row) std::memcpy(samples + row * stride, rows + 8 * row, 8);
        }
    }
    return _mm512_test_epi16_mask(largest, _mm512_set1_epi16(-2 * kSampleRange)) == 0;
}

}  // namespace feedline::jpeg
#endif
