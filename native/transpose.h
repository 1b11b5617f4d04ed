// These transposes are written so that compilers turn them into a few vector shuffles on any processor.
#pragma once

#include "cpu.h"

namespace feedline {

// Interleaves the two halves of `in`, as one shuffles cards.
template <class T, int Count>
FEEDLINE_INLINE void riffle(const T (&in)[Count], T (&out)[Count]) {
    // If the compiler unrolled this loop first, it would no longer recognise it as a shuffle.
#pragma GCC unroll 1
    for (int index = 0; index < Count / 2; ++index) {
        out[2 * index] = in[index];
        out[2 * index + 1] = in[Count / 2 + index];
    }
}

// Each riffle rotates an index by one bit, so these swap row and column. Both arrays are overwritten.
template <class T>
FEEDLINE_INLINE void transpose(T (&in)[8 * 8], T (&out)[8 * 8]) {
    riffle(in, out), riffle(out, in), riffle(in, out);
}

template <class T>
FEEDLINE_INLINE void transpose(T (&square)[16 * 16]) {
    T other[16 * 16];
    riffle(square, other), riffle(other, square), riffle(square, other), riffle(other, square);
}

}  // namespace feedline
