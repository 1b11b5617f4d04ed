#include "jpeg/colour.h"

#include "avx512.h"
#include "image/planes.h"

#ifdef FEEDLINE_NEON
#include <arm_neon.h>
#endif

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

[[maybe_unused]] constexpr int16_t kRedFraction = short_fraction(kRedFromRed),
                                   kBlueFraction = short_fraction(kBlueFromBlue);

#ifdef FEEDLINE_AVX2
struct Rgb16 {
    __m256i red, green, blue;
};

FEEDLINE_AVX2_INLINE __m256i green_shift(__m256i chroma_pairs) {
    const __m256i fixed = weigh_pairs(chroma_pairs, kGreenFromBlue, kGreenFromRed + kOne);
    return _mm256_srai_epi32(_mm256_add_epi32(fixed, _mm256_set1_epi32(kHalf)), 16);
}

FEEDLINE_AVX2_INLINE Rgb16 convert(__m256i luma, __m256i blue_chroma, __m256i red_chroma) {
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

constexpr auto kHighHalves =
    vector_of<int16_t>([](int item) { return item % 8 / 4 * 32 + item / 8 * 8 + item % 4 * 2 + 1; });

FEEDLINE_AVX512_INLINE __m512i centred(__m512i chroma) {
    return _mm512_sub_epi16(chroma, _mm512_set1_epi16(128));
}

FEEDLINE_AVX512_INLINE void convert(__m512i luma, __m512i cb, __m512i cr, __m512i (&rgb)[3]) {
    const __m512i weights = _mm512_set1_epi32((kGreenFromRed + kOne) << 16 | uint16_t(kGreenFromBlue));
    const __m512i low = _mm512_dpwssd_epi32(_mm512_set1_epi32(kHalf), _mm512_unpacklo_epi16(cb, cr), weights);
    const __m512i high = _mm512_dpwssd_epi32(_mm512_set1_epi32(kHalf), _mm512_unpackhi_epi16(cb, cr), weights);
    rgb[0] = _mm512_add_epi16(_mm512_add_epi16(luma, cr), _mm512_mulhrs_epi16(cr, _mm512_set1_epi16(kRedFraction)));
    rgb[1] = _mm512_add_epi16(_mm512_sub_epi16(luma, cr), _mm512_permutex2var_epi16(low, load_512(&kHighHalves), high));
    rgb[2] = _mm512_add_epi16(_mm512_add_epi16(luma, cb), _mm512_mulhrs_epi16(cb, _mm512_set1_epi16(kBlueFraction)));
}

FEEDLINE_AVX512 void to_rgb_avx512(const uint8_t* luma, const uint8_t* blue_chroma, const uint8_t* red_chroma,
                                   int count, uint8_t* red, uint8_t* green, uint8_t* blue) {
    const __m512i zero = _mm512_setzero_si512();
    for (int x = 0; x < count; x += 64) {
        const __m512i y = load_512(luma + x), cb = load_512(blue_chroma + x), cr = load_512(red_chroma + x);
        __m512i low[3], high[3];
        convert(_mm512_unpacklo_epi8(y, zero), centred(_mm512_unpacklo_epi8(cb, zero)),
                centred(_mm512_unpacklo_epi8(cr, zero)), low);
        convert(_mm512_unpackhi_epi8(y, zero), centred(_mm512_unpackhi_epi8(cb, zero)),
                centred(_mm512_unpackhi_epi8(cr, zero)), high);
        _mm512_storeu_si512(red + x, _mm512_packus_epi16(low[0], high[0]));
        _mm512_storeu_si512(green + x, _mm512_packus_epi16(low[1], high[1]));
        _mm512_storeu_si512(blue + x, _mm512_packus_epi16(low[2], high[2]));
    }
}

// These pair each of 32 samples with its neighbour, in a vector that starts one sample early.
constexpr auto kWithLeft = vector_of<uint8_t>([](int byte) { return byte / 2 + 1 - byte % 2; });
constexpr auto kWithRight = vector_of<uint8_t>([](int byte) { return byte / 2 + 1 + byte % 2; });

FEEDLINE_AVX512_INLINE __m512i weigh_neighbours(__m512i nearer, __m512i farther, __m512i pairing, uint16_t bias) {
    const __m512i near = _mm512_maddubs_epi16(_mm512_permutexvar_epi8(pairing, nearer), _mm512_set1_epi16(3 << 8 | 9));
    const __m512i far = _mm512_maddubs_epi16(_mm512_permutexvar_epi8(pairing, farther), _mm512_set1_epi16(1 << 8 | 3));
    return _mm512_add_epi16(_mm512_add_epi16(near, far), _mm512_set1_epi16(bias));
}

FEEDLINE_AVX512 void interpolate_avx512(const uint8_t* nearer, const uint8_t* farther, int count, uint16_t left_bias,
                                        uint16_t right_bias, uint8_t* target) {
    for (int x = 0; x < count; x += 32) {
        const __m512i near = load_512(nearer + x - 1), far = load_512(farther + x - 1);
        const __m512i left = _mm512_srli_epi16(weigh_neighbours(near, far, load_512(&kWithLeft), left_bias), 4);
        const __m512i right = _mm512_slli_epi16(weigh_neighbours(near, far, load_512(&kWithRight), right_bias), 4);
        _mm512_storeu_si512(target + 2 * x, left | (right & _mm512_set1_epi16(-256)));
    }
}
#endif

#ifdef FEEDLINE_NEON
// Returns red, green and blue, less the luma.
FEEDLINE_INLINE int16x8x3_t colour_shifts(uint16x8_t blue_chroma, uint16x8_t red_chroma) {
    const int16x8_t cb = vreinterpretq_s16_u16(blue_chroma), cr = vreinterpretq_s16_u16(red_chroma);
    const int32x4_t low =
        vmlal_n_s16(vmull_n_s16(vget_low_s16(cb), kGreenFromBlue), vget_low_s16(cr), kGreenFromRed + kOne);
    const int32x4_t high = vmlal_high_n_s16(vmull_high_n_s16(cb, kGreenFromBlue), cr, kGreenFromRed + kOne);
    return {{cr + vqrdmulhq_n_s16(cr, kRedFraction), vrshrn_high_n_s32(vrshrn_n_s32(low, 16), high, 16) - cr,
             cb + vqrdmulhq_n_s16(cb, kBlueFraction)}};
}

FEEDLINE_INLINE uint8x16_t shifted_luma(uint8x16_t luma, int16x8_t low, int16x8_t high) {
    return vqmovun_high_s16(vqmovun_s16(vreinterpretq_s16_u16(vaddw_u8(vreinterpretq_u16_s16(low), vget_low_u8(luma)))),
                            vreinterpretq_s16_u16(vaddw_high_u8(vreinterpretq_u16_s16(high), luma)));
}

void to_rgb_neon(const uint8_t* luma, const uint8_t* blue_chroma, const uint8_t* red_chroma, int count, uint8_t* red,
                 uint8_t* green, uint8_t* blue) {
    const uint8x16_t middle = vdupq_n_u8(128);
    for (int x = 0; x < count; x += 16) {
        const uint8x16_t y = vld1q_u8(luma + x), cb = vld1q_u8(blue_chroma + x), cr = vld1q_u8(red_chroma + x);
        const int16x8x3_t low = colour_shifts(vsubl_u8(vget_low_u8(cb), vget_low_u8(middle)),
                                              vsubl_u8(vget_low_u8(cr), vget_low_u8(middle)));
        const int16x8x3_t high = colour_shifts(vsubl_high_u8(cb, middle), vsubl_high_u8(cr, middle));
        vst1q_u8(red + x, shifted_luma(y, low.val[0], high.val[0]));
        vst1q_u8(green + x, shifted_luma(y, low.val[1], high.val[1]));
        vst1q_u8(blue + x, shifted_luma(y, low.val[2], high.val[2]));
    }
}
#endif

}  // namespace

void upsample(ChromaRows rows, int count, uint8_t* target) {
    // Rounding up to whole vectors saves a scalar tail.
    count = round_up(count, 32);
    const uint8_t* const farther = rows.farther ? rows.farther : rows.nearer;
    const uint16_t left_bias = rows.farther ? 8 : 4, right_bias = rows.farther ? 7 : 8;
#ifdef FEEDLINE_AVX512
    if (use_avx512()) return interpolate_avx512(rows.nearer, farther, count, left_bias, right_bias, target);
#endif
    dispatch<interpolate>(rows.nearer, farther, count, left_bias, right_bias, target);
}

void to_rgb(const uint8_t* luma, const uint8_t* blue_chroma, const uint8_t* red_chroma, int count, uint8_t* red,
            uint8_t* green, uint8_t* blue) {
#ifdef FEEDLINE_AVX2
    if (use_avx512()) return to_rgb_avx512(luma, blue_chroma, red_chroma, count, red, green, blue);
    if (use_avx2()) return to_rgb_avx2(luma, blue_chroma, red_chroma, count, red, green, blue);
#endif
#ifdef FEEDLINE_NEON
    if (use_neon()) return to_rgb_neon(luma, blue_chroma, red_chroma, count, red, green, blue);
#endif
    to_rgb_portable(luma, blue_chroma, red_chroma, count, red, green, blue);
}

}  // namespace feedline::jpeg
