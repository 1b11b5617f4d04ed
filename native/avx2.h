// These small helpers serve the hand-written AVX2 code.
#pragma once

#include "cpu.h"

#ifdef FEEDLINE_AVX2
// GCC 12 warns about the values that its own AVX-512 header leaves undefined on purpose.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

#define FEEDLINE_AVX2_INLINE FEEDLINE_AVX2 FEEDLINE_INLINE

namespace feedline {

FEEDLINE_AVX2_INLINE __m128i load_128(const void* source) {
    return _mm_loadu_si128(static_cast<const __m128i*>(source));
}

FEEDLINE_AVX2_INLINE __m256i load_256(const void* source) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(source));
}

FEEDLINE_AVX2_INLINE void store_256(void* target, __m256i value) {
    _mm256_storeu_si256(static_cast<__m256i*>(target), value);
}

// Stores each quarter of `value` at an address of its own.
FEEDLINE_AVX2_INLINE void store_quarters(__m256i value, void* first, void* second, void* third, void* fourth) {
    const __m128i low = _mm256_castsi256_si128(value), high = _mm256_extracti128_si256(value, 1);
    _mm_storeu_si64(first, low);
    _mm_storeh_pi(static_cast<__m64*>(second), _mm_castsi128_ps(low));
    _mm_storeu_si64(third, high);
    _mm_storeh_pi(static_cast<__m64*>(fourth), _mm_castsi128_ps(high));
}

// Returns the 32-bit weighted sum of each pair of 16-bit values.
FEEDLINE_AVX2_INLINE __m256i weigh_pairs(__m256i pairs, int first, int second) {
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32(uint32_t(second) << 16 | uint16_t(first)));
}

}  // namespace feedline
#endif
