// Defines one Huffman code, and makes the lookup tables for it.
#pragma once

#include <array>

#include "buffer.h"
#include "cpu.h"

namespace feedline::jpeg {

constexpr int kSymbolBits = 10;  // This many bits index a table of Symbols.
constexpr int kSkipBits = 11;    // This many bits index a table of Skips.

constexpr int kLongestSymbol = 16 + 11;
constexpr int kLongestTabledSymbol = 18;  // Three such symbols fit one read of the scan.
constexpr int kEndOfBlock = 64;           // A run of this length passes the block's end from anywhere.
constexpr int kLongestJoinedRun = 12;

// Describes a code word together with the magnitude bits that follow it.
struct Symbol {
    uint8_t length;  // This counts bits. It is zero when there is no such symbol, or the table has no room for it.
    uint8_t run;     // This many zero coefficients come before this one.
    // Adding this to all `length` bits gives the coefficient: it cancels the code word and applies the sign.
    uint16_t bias;

    FEEDLINE_INLINE uint16_t value(uint64_t window) const { return (window >> (-length & 63)) + bias; }
};

// Says how far one or more symbols move a reader that does not want their values.
struct Skip {
    uint8_t length;
    uint8_t run;  // This is the number of coefficients passed, less one.
};

class HuffmanCode {
public:
    bool is(Bytes definition) const;
    // Returns false for a code that Pillow would refuse.
    bool define(Bytes definition, bool is_dc);

    // Returns the symbol at the top of `window`, however long it is.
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
    std::array<Word, 256> words_;  // The shortest words come first.
    int word_count_ = 0;
    // For each length, this is the first 16-bit window that starts with a longer word.
    std::array<uint32_t, 17> limits_;
    std::array<int, 17> offsets_;  // For each length, adding this to a word's bits gives its place in words_.
};

}  // namespace feedline::jpeg
