// One Huffman code, and the lookup tables that are made from it.
#pragma once

#include <array>

#include "buffer.h"
#include "cpu.h"

namespace feedline::jpeg {

constexpr int kSymbolBits = 10;  // index of a table of Symbols
constexpr int kSkipBits = 11;    // index of a table of Skips

constexpr int kLongestSymbol = 16 + 11;
constexpr int kLongestTabledSymbol = 18;  // three fit one read of the scan
constexpr int kEndOfBlock = 64;           // a run that passes the end from anywhere
constexpr int kLongestJoinedRun = 12;

// A code word together with the magnitude bits that follow it.
struct Symbol {
    uint8_t length;  // in bits; zero when there is no such symbol, or the table has no room for it
    uint8_t run;     // of zero coefficients before this one
    uint16_t bias;   // added to all `length` bits, gives the coefficient: it cancels the code word and applies the sign

    FEEDLINE_INLINE uint16_t value(uint64_t window) const { return (window >> (-length & 63)) + bias; }
};

// How far one or more symbols move a reader that does not want their values.
struct Skip {
    uint8_t length;
    uint8_t run;  // coefficients passed, less one
};

class HuffmanCode {
public:
    bool is(Bytes definition) const;
    // False for a code that Pillow would refuse.
    bool define(Bytes definition, bool is_dc);

    // The symbol at the top of `window`, however long.
    Symbol read(uint64_t window) const;

    void fill_symbols(Symbol* table) const;
    void fill_skips(Skip* table) const;
    // Each entry passes as many symbols as its index shows. It cannot see a block fill up, so it must not be used
    // within kLongestJoinedRun coefficients of the end.
    void fill_joined_skips(Skip* table) const;

private:
    struct Word {
        uint16_t bits;
        uint8_t length, run, magnitude_bits;
        bool valid;

        Symbol symbol(bool positive) const;
    };

    std::array<uint8_t, 16 + 256> definition_;
    size_t definition_size_ = 0;
    std::array<Word, 256> words_;  // shortest first
    int word_count_ = 0;
    std::array<uint32_t, 17> limits_;  // by length: the first 16-bit window that starts with a longer word
    std::array<int, 17> offsets_;      // by length: from a word's bits to its place in words_
};

}  // namespace feedline::jpeg
