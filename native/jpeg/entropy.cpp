#include "jpeg/entropy.h"

#include "jpeg/idct.h"

namespace feedline::jpeg {
namespace {

constexpr int kSymbolsPerRead = 3;
static_assert(kSymbolsPerRead * kLongestTabledSymbol <= 56);

// Each lane takes one row of MCUs at a time.
class RowDecoder {
public:
    struct Lane {
        alignas(64) int16_t coefficients[kChunkBlocks * 64];
        uint32_t bit, cursor;
        std::array<uint16_t, 3> dc;
        // These place the chunk's first MCU within the rectangle. The column is negative between the seek point and the
        // rectangle.
        int row, column;
        int chunk_mcus, mcus_to_restart;
    };
    Lane lanes[kLanes];

    RowDecoder(const Frame& frame, const Scan& scan, const Codebook& codebook, SeekIndex index, Box pixels,
               const Samples& samples)
        : frame_(frame),
          scan_(scan),
          codebook_(codebook),
          index_(index),
          samples_(samples),
          most_chunk_mcus_(kChunkBlocks / frame.blocks_per_mcu()),
          luma_columns_(blocks_of(pixels.x, samples.mcus.x.first * frame.luma_across)),
          luma_rows_(blocks_of(pixels.y, samples.mcus.y.first * frame.luma_down)) {
        for (int each = 0; each < frame.component_count; ++each)
            quantisers_[each].set(frame.components[each].quantisation);
    }

    bool failed() const { return failed_; }

    bool start(Lane& lane) {
        if (failed_ || next_row_ == samples_.mcus.y.count) return false;
        lane.row = next_row_++;
        const int wanted = (samples_.mcus.y.first + lane.row) * frame_.mcus_across + samples_.mcus.x.first;
        const SeekPoint& point = index_.points[wanted / index_.spacing];
        lane.bit = point.bit;
        lane.dc = point.dc;
        lane.column = -(wanted % index_.spacing);
        lane.mcus_to_restart = frame_.restart_interval - (wanted + lane.column) % frame_.restart_interval;
        return start_chunk(lane);
    }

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
        if (!finish_chunk(lane)) return fail();
        return lane.column < samples_.mcus.x.count && start_chunk(lane);
    }

private:
    // Returns the blocks that `pixels` touch, counted from block `origin`.
    static Span blocks_of(Span pixels, int origin) {
        return {pixels.first / 8 - origin, divide_up(pixels.end(), 8) - pixels.first / 8};
    }

    bool fail() {
        failed_ = true;
        return false;
    }

    int first_block(const Lane& lane) const { return kChunkBlocks - lane.chunk_mcus * frame_.blocks_per_mcu(); }

    bool start_chunk(Lane& lane) {
        if (lane.bit > scan_.bit_count()) return fail();
        lane.chunk_mcus = std::min({most_chunk_mcus_, samples_.mcus.x.count - lane.column, lane.mcus_to_restart});
        lane.cursor = cursor_before(first_block(lane));
        std::memset(lane.coefficients, 0, sizeof lane.coefficients);
        return true;
    }

    bool read_long_symbol(Lane& lane) {
        const uint64_t window = peek(scan_.data(), lane.bit);
        const Symbol symbol = codebook_.read(lane.cursor, window);
        if (symbol.length == 0) return fail();
        lane.bit += symbol.length;
        lane.cursor = codebook_.successor[lane.cursor] + symbol.run;
        lane.coefficients[codebook_.destination[lane.cursor]] = symbol.value(window);
        return true;
    }

    template <int Across, int Down, int Chroma>
    int list_blocks(Lane& lane, Block* blocks) const {
        const Planes luma = samples_.luma, chroma = samples_.chroma;
        int16_t* coefficients = lane.coefficients + 64 * first_block(lane);
        int count = 0;
        for (int column = lane.column; column < lane.column + lane.chunk_mcus; ++column) {
            for (int block = 0; block < Across * Down; ++block, coefficients += 64) {
                coefficients[0] = lane.dc[0] += coefficients[0];
                const int x = column * Across + block % Across, y = lane.row * Down + block / Across;
                if (x < luma_columns_.first || x >= luma_columns_.end() || y < luma_rows_.first ||
                    y >= luma_rows_.end())
                    continue;
                blocks[count++] = {coefficients, &quantisers_[0], luma.row(0, 8 * y) + 8 * x, luma.row_stride};
            }
            for (int plane = 0; plane < Chroma; ++plane, coefficients += 64) {
                coefficients[0] = lane.dc[1 + plane] += coefficients[0];
                if (column < 0) continue;
                blocks[count++] = {coefficients, &quantisers_[1 + plane], chroma.row(plane, 8 * lane.row) + 8 * column,
                                   chroma.row_stride};
            }
        }
        return count;
    }

    bool finish_chunk(Lane& lane) const {
        Block blocks[kChunkBlocks];
        const int count = frame_.component_count == 1 ? list_blocks<1, 1, 0>(lane, blocks)
                          : frame_.luma_across == 1   ? list_blocks<1, 1, 2>(lane, blocks)
                          : frame_.luma_down == 1     ? list_blocks<2, 1, 2>(lane, blocks)
                                                      : list_blocks<2, 2, 2>(lane, blocks);
        lane.column += lane.chunk_mcus;
        lane.mcus_to_restart -= lane.chunk_mcus;
        if (lane.mcus_to_restart == 0) {
            lane.mcus_to_restart = frame_.restart_interval;
            lane.bit = round_up(lane.bit, 8u);
            lane.dc = {};
        }
        return inverse_dct(blocks, count);
    }

    const Frame& frame_;
    const Scan& scan_;
    const Codebook& codebook_;
    const SeekIndex index_;
    const Samples samples_;
    const int most_chunk_mcus_;
    const Span luma_columns_, luma_rows_;
    Quantiser quantisers_[3];
    int next_row_ = 0;
    bool failed_ = false;
};

}  // namespace

bool decode_mcus(const Frame& frame, const Scan& scan, const Codebook& codebook, SeekIndex index, Box pixels,
                 const Samples& samples) {
    RowDecoder decoder(frame, scan, codebook, index, pixels, samples);
    run_lanes(decoder);
    return !decoder.failed();
}

}  // namespace feedline::jpeg
