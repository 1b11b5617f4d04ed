// Holds everything that the entropy loops look up, arranged so that a symbol needs no branch.
//
// A reader takes a chunk of a few MCUs at a time. Its cursor is kCursorsPerBlock * (block + 1) + k, where k is the last
// coefficient read, or 63 and above once the block is over. Tables indexed by the cursor say which code applies next
// and where a coefficient goes. After the chunk's last block they name a table of zeros, which stops the loop. The loop
// needs no other test, since each symbol moves the cursor forward and none can move it out of the tables.
#pragma once

#include "jpeg/huffman.h"
#include "jpeg/markers.h"

namespace feedline::jpeg {

constexpr int kChunkBlocks = 12;  // This is a whole number of MCUs in every layout.
constexpr int kCursorsPerBlock = 128;
constexpr int kCursors = (kChunkBlocks + 1) * kCursorsPerBlock;

static_assert(63 + kEndOfBlock < kCursorsPerBlock);
static_assert(kChunkBlocks * 64 * kLongestSymbol / 8 + 16 < Scan::kPadding, "a chunk may start at the end of the scan");

// A short chunk leaves out the first blocks, so that all chunks end at the same cursors.
constexpr uint32_t cursor_before(int block) {
    return block * kCursorsPerBlock + 63;
}

constexpr bool chunk_is_over(uint32_t cursor) {
    return cursor >= cursor_before(kChunkBlocks);
}

// A codebook is kept from file to file, and only the tables that differ are built again.
class Codebook {
    static constexpr int kCodes = 6;  // Each component has a DC code and an AC code.
    static constexpr int kStop = kCodes;
    static constexpr int kFirstJoined = kStop + 1;

public:
    bool prepare(const Frame& frame);
    // A reader that uses `skips` must call this after prepare().
    void prepare_skips();

    // Reads the next symbol without the tables, which is slow but knows every symbol. The chunk must not be over.
    Symbol read(uint32_t cursor, uint64_t window) const {
        return codes_[symbol_table[cursor] >> kSymbolBits].read(window);
    }

    // Code 2i is the DC code of component i, and the next is its AC code.
    const HuffmanCode& code(int number) const { return codes_[number]; }
    // If this is so, the last component has no codes of its own.
    bool chroma_shares_codes() const { return chroma_shares_codes_; }

    // These four tables are indexed by the cursor.
    uint16_t symbol_table[kCursors];  // The table for the next symbol starts here in `symbols`.
    uint16_t skip_table[kCursors];    // The table for the next symbol starts here in `skips`.
    uint16_t successor[kCursors];     // This is the cursor after a symbol with no run.
    uint16_t destination[kCursors];   // The coefficient goes here among the chunk's coefficients.

    Symbol symbols[(kStop + 1) << kSymbolBits] = {};
    Skip skips[(kFirstJoined + 3) << kSkipBits] = {};
    CompactTable compact[kCodes] = {};

private:
    bool define(int code, Bytes definition);
    void lay_out(const Frame& frame);

    std::array<HuffmanCode, kCodes> codes_;
    std::array<bool, kCodes> skips_are_stale_{};
    int blocks_per_mcu_ = 0;
    bool chroma_shares_codes_ = false;
};

}  // namespace feedline::jpeg
