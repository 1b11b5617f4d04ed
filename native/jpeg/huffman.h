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

// A compact table has 128 entries, so that it fits in registers. Longer words start with more ones, so its index takes
// more bits of a window that is larger: the windows from `start` on are told apart by their first `bits` bits.
struct CompactRange {
    int start, bits, first_entry;

    constexpr int offset() const { return (start >> (16 - bits)) - first_entry; }
};
constexpr CompactRange kCompactRanges[] = {{0, 6, 0}, {0xE000, 8, 56}, {0xF800, 10, 80}, {0xFC00, 11, 96}};
constexpr int kLongestCompactSymbol = 15;

// Both parts of an entry are zero for a symbol that the table has no room for.
struct alignas(64) CompactTable {
    uint8_t lengths[128];   // The low four bits count all of the symbol's bits, and the high four its magnitude bits.
    uint8_t advances[128];  // This is the run plus one.
};

class HuffmanCode {
public:
    bool is(Bytes definition) const;
    // Returns false for a code that Pillow would refuse.
    bool define(Bytes definition, bool is_dc);

    // Returns the symbol at the top of `window`, however long it is.
    Symbol read(uint64_t window) const;

    void fill_symbols(Symbol* table) const;
    void fill_compact(CompactTable& table) const;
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
    // Item i is the first 16-bit window that starts with a word of more than i + 1 bits.
    std::array<uint16_t, 16> limits_;
    std::array<int, 17> offsets_;  // For each length, adding this to a word's bits gives its place in words_.
};

}  // namespace feedline::jpeg
