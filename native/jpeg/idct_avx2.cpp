#include "avx2.h"
#include "jpeg/idct.h"

#ifdef FEEDLINE_AVX2
namespace feedline::jpeg {
namespace {

// Runs eight transforms side by side, on frequencies in pairs. out[i] gets the 16-bit outputs 2i and 2i + 1, in
// alternating groups of four.
template <int Shift>
FEEDLINE_AVX2_INLINE void transform(const __m256i (&pairs)[4], __m256i (&out)[4]) {
    const __m256i half = _mm256_set1_epi32(1 << (Shift - 1));
    const __m256i sum = _mm256_add_epi32(weigh_pairs(pairs[0], kUnit, kUnit), half);
    const __m256i difference = _mm256_add_epi32(weigh_pairs(pairs[0], kUnit, -kUnit), half);
    const __m256i outer = weigh_pairs(pairs[1], kEvenWeights[0][0], kEvenWeights[0][1]);
    const __m256i inner = weigh_pairs(pairs[1], kEvenWeights[1][0], kEvenWeights[1][1]);
    const __m256i even[4] = {_mm256_add_epi32(sum, outer), _mm256_add_epi32(difference, inner),
                             _mm256_sub_epi32(difference, inner), _mm256_sub_epi32(sum, outer)};
    __m256i wide[8];
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index) {
        const int (&weights)[4] = kOddWeights[index];
        const __m256i odd = _mm256_add_epi32(weigh_pairs(pairs[2], weights[0], weights[1]),
                                             weigh_pairs(pairs[3], weights[2], weights[3]));
        wide[index] = _mm256_srai_epi32(_mm256_add_epi32(even[index], odd), Shift);
        wide[7 - index] = _mm256_srai_epi32(_mm256_sub_epi32(even[index], odd), Shift);
    }
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index) out[index] = _mm256_packs_epi32(wide[2 * index], wide[2 * index + 1]);
}

template <int Choice>
FEEDLINE_AVX2_INLINE __m256i pick_pairs(__m256i first, __m256i second) {
    return _mm256_castps_si256(_mm256_shuffle_ps(_mm256_castsi256_ps(first), _mm256_castsi256_ps(second), Choice));
}

// Turns rows that hold pairs of columns into pairs of columns that run over the rows.
FEEDLINE_AVX2_INLINE void transpose(const __m256i (&rows)[4], __m256i (&pairs)[4]) {
    const __m256i top_even = pick_pairs<0x88>(rows[0], rows[1]), top_odd = pick_pairs<0xDD>(rows[0], rows[1]);
    const __m256i bottom_even = pick_pairs<0x88>(rows[2], rows[3]), bottom_odd = pick_pairs<0xDD>(rows[2], rows[3]);
    pairs[0] = _mm256_permute2x128_si256(top_even, bottom_even, 0x20);
    pairs[1] = _mm256_permute2x128_si256(top_odd, bottom_odd, 0x20);
    pairs[2] = _mm256_permute2x128_si256(top_even, bottom_even, 0x31);
    pairs[3] = _mm256_permute2x128_si256(top_odd, bottom_odd, 0x31);
}

// Returns four columns as unsigned bytes, row after row.
FEEDLINE_AVX2_INLINE __m256i to_rows(__m256i left, __m256i right) {
    const __m256i order =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15));
    return _mm256_shuffle_epi8(_mm256_xor_si256(_mm256_packs_epi16(left, right), _mm256_set1_epi8(-128)), order);
}

}  // namespace

FEEDLINE_AVX2 bool inverse_dct_avx2(const Block* blocks, int count) {
    __m256i largest = _mm256_setzero_si256();
    for (int number = 0; number < count; ++number) {
        const auto [coefficients, quantiser, samples, stride] = blocks[number];
        __m256i pairs[4], out[4];
#pragma GCC unroll 4
        for (int index = 0; index < 4; ++index) {
            const __m256i values = load_256(coefficients + 16 * index);
            const __m256i limited =
                _mm256_min_epu16(_mm256_abs_epi16(values), load_256(quantiser->limits + 16 * index));
            pairs[index] =
                _mm256_mullo_epi16(_mm256_sign_epi16(limited, values), load_256(quantiser->steps + 16 * index));
        }
        transform<kColumnShift>(pairs, out);
        transpose(out, pairs);
        transform<kRowShift>(pairs, out);
#pragma GCC unroll 4
        for (const __m256i& columns : out) {
            largest = _mm256_or_si256(largest, _mm256_add_epi16(columns, _mm256_set1_epi16(kSampleRange)));
        }
        const __m256i left = to_rows(out[0], out[1]), right = to_rows(out[2], out[3]);
        store_quarters(_mm256_unpacklo_epi32(left, right), samples, samples + stride, samples + 4 * stride,
                       samples + 5 * stride);
        store_quarters(_mm256_unpackhi_epi32(left, right), samples + 2 * stride, samples + 3 * stride,
                       samples + 6 * stride, samples + 7 * stride);
    }
    return _mm256_testz_si256(largest, _mm256_set1_epi16(-2 * kSampleRange));
}

}  // namespace feedline::jpeg
#endif
