#include "jpeg/colour.h"

#include "avx2.h"
#include "image/planes.h"

namespace feedline::jpeg {
namespace {

// These factors are in 16-bit fixed point.
constexpr int kRedFromRed = 91881, kGreenFromBlue = -22554, kGreenFromRed = -46802, kBlueFromBlue = 116130;
constexpr int kOne = 1 << 16, kHalf = 1 << 15;

constexpr int rounded(int fixed) {
    return (fixed + kHalf) >> 16;
}

FEEDLINE_INLINE void interpolate(const uint8_t* __restrict nearer, const uint8_t* __restrict farther, int count,
                                 uint16_t left_bias, uint16_t right_bias, uint8_t* __restrict target) {
    const auto column = [&](int x) { return uint16_t(3 * nearer[x] + farther[x]); };
    for (int x = 0; x < count; ++x) {
        const uint16_t left = uint16_t(3 * column(x) + column(x - 1) + left_bias) >> 4;
        const uint16_t right = uint16_t(3 * column(x) + column(x + 1) + right_bias) >> 4;
        store<uint16_t>(target + 2 * x, left | right << 8);
    }
}

void to_rgb_portable(const uint8_t* __restrict luma, const uint8_t* __restrict blue_chroma,
                     const uint8_t* __restrict red_chroma, int count, uint8_t* __restrict red,
                     uint8_t* __restrict green, uint8_t* __restrict blue) {
    for (int x = 0; x < round_up(count, 32); ++x) {
        // Whole multiples are taken out of the factors, so that what is left multiplies in 16 bits.
        const int16_t cb = blue_chroma[x] - 128, cr = red_chroma[x] - 128;
        red[x] = clamp_to_byte(luma[x] + cr + int16_t(rounded((kRedFromRed - kOne) * cr)));
        green[x] = clamp_to_byte(luma[x] - cr + int16_t(rounded(kGreenFromBlue * cb + (kGreenFromRed + kOne) * cr)));
        blue[x] = clamp_to_byte(luma[x] + 2 * cb + int16_t(rounded((kBlueFromBlue - 2 * kOne) * cb)));
    }
}

#ifdef FEEDLINE_AVX2
// Returns the fractional part of a factor between one and two in 15 bits, chosen to round every chroma value as the
// factor does.
constexpr int16_t short_fraction(int factor) {
    for (int fraction = (factor - kOne) / 2 - 4;; ++fraction) {
        bool same = true;
        for (int value = -128; value < 128; ++value) {
            same = same && value + rounded(2 * fraction * value) == rounded(factor * value);
        }
        if (same) return fraction;
    }
}

struct Rgb16 {
    __m256i red, green, blue;
};

FEEDLINE_AVX2_INLINE __m256i green_shift(__m256i chroma_pairs) {
    const __m256i fixed = weigh_pairs(chroma_pairs, kGreenFromBlue, kGreenFromRed + kOne);
    return _mm256_srai_epi32(_mm256_add_epi32(fixed, _mm256_set1_epi32(kHalf)), 16);
}

FEEDLINE_AVX2_INLINE Rgb16 convert(__m256i luma, __m256i blue_chroma, __m256i red_chroma) {
    constexpr int16_t kRedFraction = short_fraction(kRedFromRed), kBlueFraction = short_fraction(kBlueFromBlue);
    const __m256i middle = _mm256_set1_epi16(128);
    const __m256i cb = _mm256_sub_epi16(blue_chroma, middle), cr = _mm256_sub_epi16(red_chroma, middle);
    const __m256i green =
        _mm256_packs_epi32(green_shift(_mm256_unpacklo_epi16(cb, cr)), green_shift(_mm256_unpackhi_epi16(cb, cr)));
    return {_mm256_add_epi16(_mm256_add_epi16(luma, cr), _mm256_mulhrs_epi16(cr, _mm256_set1_epi16(kRedFraction))),
            _mm256_add_epi16(_mm256_sub_epi16(luma, cr), green),
            _mm256_add_epi16(_mm256_add_epi16(luma, cb), _mm256_mulhrs_epi16(cb, _mm256_set1_epi16(kBlueFraction)))};
}

FEEDLINE_AVX2 void to_rgb_avx2(const uint8_t* luma, const uint8_t* blue_chroma, const uint8_t* red_chroma, int count,
                               uint8_t* red, uint8_t* green, uint8_t* blue) {
    const __m256i zero = _mm256_setzero_si256();
    for (int x = 0; x < count; x += 32) {
        const __m256i y = load_256(luma + x), cb = load_256(blue_chroma + x), cr = load_256(red_chroma + x);
        const Rgb16 low =
            convert(_mm256_unpacklo_epi8(y, zero), _mm256_unpacklo_epi8(cb, zero), _mm256_unpacklo_epi8(cr, zero));
        const Rgb16 high =
            convert(_mm256_unpackhi_epi8(y, zero), _mm256_unpackhi_epi8(cb, zero), _mm256_unpackhi_epi8(cr, zero));
        store_256(red + x, _mm256_packus_epi16(low.red, high.red));
        store_256(green + x, _mm256_packus_epi16(low.green, high.green));
        store_256(blue + x, _mm256_packus_epi16(low.blue, high.blue));
    }
}
#endif

}  // namespace

void upsample(ChromaRows rows, int count, uint8_t* target) {
    // Rounding up to whole vectors saves a scalar tail.
    count = round_up(count, 32);
    if (rows.farther != nullptr) return dispatch<interpolate>(rows.nearer, rows.farther, count, 8, 7, target);
    dispatch<interpolate>(rows.nearer, rows.nearer, count, 4, 8, target);
}

void to_rgb(const uint8_t* luma, const uint8_t* blue_chroma, const uint8_t* red_chroma, int count, uint8_t* red,
            uint8_t* green, uint8_t* blue) {
#ifdef FEEDLINE_AVX2
    if (use_avx2()) return to_rgb_avx2(luma, blue_chroma, red_chroma, count, red, green, blue);
#endif
    to_rgb_portable(luma, blue_chroma, red_chroma, count, red, green, blue);
}

}  // namespace feedline::jpeg
