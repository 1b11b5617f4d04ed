// These small helpers serve the hand-written AVX-512 code.
#pragma once

#include "avx2.h"

#ifdef FEEDLINE_AVX512
#include <array>

#define FEEDLINE_AVX512_INLINE FEEDLINE_AVX512 FEEDLINE_INLINE

namespace feedline {

FEEDLINE_AVX512_INLINE __m512i load_512(const void* source) {
    return _mm512_loadu_si512(source);
}

// Stores the first `count` bytes of `value`, or all of them if `count` is larger.
FEEDLINE_AVX512_INLINE void store_first(void* target, int count, __m512i value) {
    _mm512_mask_storeu_epi8(target, _bzhi_u64(~0ull, count < 64 ? count : 64), value);
}

// Returns the contents of a vector whose item i is item(i).
template <class T, class Item>
constexpr std::array<T, 64 / sizeof(T)> vector_of(Item item) {
    std::array<T, 64 / sizeof(T)> items{};
    for (size_t index = 0; index < items.size(); ++index) items[index] = T(item(int(index)));
    return items;
}

}  // namespace feedline
#endif
