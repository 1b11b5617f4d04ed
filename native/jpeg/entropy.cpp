#include "jpeg/entropy.h"

namespace feedline::jpeg {
namespace {

constexpr int kSymbolsPerRead = 3;
static_assert(kSymbolsPerRead * kLongestTabledSymbol <= 56 && kChunkBlocks <= kMostChunkBlocks);

// Each lane takes one row of MCUs at a time.
class RowDecoder {
public:
    struct Lane : Segment {
        uint32_t cursor;
        alignas(64) int16_t coefficients[kChunkBlocks * 64];
    };
    Lane lanes[kLanes];

    RowDecoder(const Scan& scan, const Codebook& codebook, Segments& segments)
        : scan_(scan), codebook_(codebook), segments_(segments) {
        segments.divide(kChunkBlocks, false);
    }

    bool start(Lane& lane) { return segments_.start(lane) && clear(lane); }

    template <int Live>
    FEEDLINE_INLINE int advance() {
        const Codebook& book = codebook_;
        // A marker bit sits below each window's bits. Its position tells how far the window has been shifted.
        uint64_t windows[Live];
        size_t cursors[Live];
#pragma GCC unroll 8
        for (int lane = 0; lane < Live; ++lane) windows[lane] = 1, cursors[lane] = lanes[lane].cursor;
        for (;;) {
#pragma GCC unroll 8
            for (int lane = 0; lane < Live; ++lane) {
                lanes[lane].bit += __builtin_ctzll(windows[lane]);
                windows[lane] = peek(scan_.data(), lanes[lane].bit) | 1;
            }
#pragma GCC unroll 32
            for (int step = 0; step < kSymbolsPerRead * Live; ++step) {
                const int lane = step % Live;
                uint64_t& window = windows[lane];
                size_t& cursor = cursors[lane];
                const Symbol& symbol = book.symbols[(window >> (64 - kSymbolBits)) + book.symbol_table[cursor]];
                const int length = symbol.length;
                if (FEEDLINE_UNLIKELY(length == 0)) {
#pragma GCC unroll 8
                    for (int each = 0; each < Live; ++each) {
                        lanes[each].bit += __builtin_ctzll(windows[each]);
                        lanes[each].cursor = cursors[each];
                    }
                    return lane;
                }
                cursor = size_t(book.successor[cursor]) + symbol.run;
                lanes[lane].coefficients[book.destination[cursor]] = symbol.value(window);
                window <<= length;
            }
        }
    }

    bool resume(Lane& lane) {
        if (!chunk_is_over(lane.cursor)) return read_long_symbol(lane);
        return segments_.finish_chunk(lane, lane.coefficients + 64 * first_block(lane)) && clear(lane);
    }

private:
    int first_block(const Lane& lane) const { return kChunkBlocks - segments_.chunk_blocks(lane); }

    bool clear(Lane& lane) const {
        lane.cursor = cursor_before(first_block(lane));
        std::memset(lane.coefficients + 64 * first_block(lane), 0, sizeof(int16_t) * 64 * segments_.chunk_blocks(lane));
        return true;
    }

    bool read_long_symbol(Lane& lane) {
        const uint64_t window = peek(scan_.data(), lane.bit);
        const Symbol symbol = codebook_.read(lane.cursor, window);
        if (symbol.length == 0) return segments_.fail();
        lane.bit += symbol.length;
        lane.cursor = codebook_.successor[lane.cursor] + symbol.run;
        lane.coefficients[codebook_.destination[lane.cursor]] = symbol.value(window);
        return true;
    }

    const Scan& scan_;
    const Codebook& codebook_;
    Segments& segments_;
};

}  // namespace

void read_segments(const Scan& scan, const Codebook& codebook, Segments& segments) {
    RowDecoder decoder(scan, codebook, segments);
    run_lanes(decoder);
}

}  // namespace feedline::jpeg
