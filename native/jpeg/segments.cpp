#include "jpeg/segments.h"

namespace feedline::jpeg {
namespace {

// Returns the blocks that `pixels` touch, counted from block `origin`.
Span blocks_of(Span pixels, int origin) {
    return {pixels.first / 8 - origin, divide_up(pixels.end(), 8) - pixels.first / 8};
}

}  // namespace

Segments::Segments(const Frame& frame, const Scan& scan, SeekIndex index, Box pixels, const Samples& samples)
    : frame_(frame),
      scan_(scan),
      index_(index),
      samples_(samples),
      luma_columns_(blocks_of(pixels.x, samples.mcus.x.first * frame.luma_across)),
      luma_rows_(blocks_of(pixels.y, samples.mcus.y.first * frame.luma_down)) {
    for (int each = 0; each < frame.component_count; ++each) quantisers_[each].set(frame.components[each].quantisation);
}

int Segments::mcus_in_split_segment(int chunk_blocks) const {
    return std::max(chunk_blocks / frame_.blocks_per_mcu() / index_.spacing, 1) * index_.spacing;
}

int Segments::count_if_split(int chunk_blocks) const {
    return samples_.mcus.y.count * divide_up(samples_.mcus.x.count, mcus_in_split_segment(chunk_blocks));
}

void Segments::divide(int chunk_blocks, bool split_rows) {
    most_chunk_mcus_ = chunk_blocks / frame_.blocks_per_mcu();
    most_segment_mcus_ = split_rows ? mcus_in_split_segment(chunk_blocks) : samples_.mcus.x.count + index_.spacing;
}

bool Segments::start(Segment& segment) {
    const Box& mcus = samples_.mcus;
    if (failed_ || next_row_ == mcus.y.count) return false;
    const int wanted = (mcus.y.first + next_row_) * frame_.mcus_across + mcus.x.first + next_column_;
    const SeekPoint& point = index_.points[wanted / index_.spacing];
    const int skipped = wanted % index_.spacing;
    segment.bit = point.bit;
    segment.dc = point.dc;
    segment.row = next_row_;
    segment.column = next_column_ - skipped;
    segment.end_column = next_column_ = std::min(segment.column + most_segment_mcus_, mcus.x.count);
    segment.mcus_to_restart = frame_.restart_interval - (wanted - skipped) % frame_.restart_interval;
    if (next_column_ == mcus.x.count) next_column_ = 0, ++next_row_;
    return start_chunk(segment);
}

bool Segments::start_chunk(Segment& segment) {
    if (segment.bit > scan_.bit_count()) return fail();
    segment.chunk_mcus = std::min({most_chunk_mcus_, segment.end_column - segment.column, segment.mcus_to_restart});
    return true;
}

template <int Across, int Down, int Chroma>
int Segments::list_blocks(Segment& segment, int16_t* coefficients, Block* blocks) const {
    const Planes luma = samples_.luma, chroma = samples_.chroma;
    const Segment chunk = segment;
    auto dc = segment.dc;
    int count = 0;
    for (int column = chunk.column; column < chunk.column + chunk.chunk_mcus; ++column) {
        for (int block = 0; block < Across * Down; ++block, coefficients += 64) {
            coefficients[0] = dc[0] += coefficients[0];
            const int x = column * Across + block % Across, y = chunk.row * Down + block / Across;
            if (x < luma_columns_.first || x >= luma_columns_.end() || y < luma_rows_.first || y >= luma_rows_.end())
                continue;
            blocks[count++] = {coefficients, &quantisers_[0], luma.row(0, 8 * y) + 8 * x, luma.row_stride};
        }
        for (int plane = 0; plane < Chroma; ++plane, coefficients += 64) {
            coefficients[0] = dc[1 + plane] += coefficients[0];
            if (column < 0) continue;
            blocks[count++] = {coefficients, &quantisers_[1 + plane], chroma.row(plane, 8 * chunk.row) + 8 * column,
                               chroma.row_stride};
        }
    }
    segment.dc = dc;
    return count;
}

bool Segments::finish_chunk(Segment& segment, int16_t* coefficients) {
    Block blocks[kMostChunkBlocks];
    const int count = frame_.component_count == 1 ? list_blocks<1, 1, 0>(segment, coefficients, blocks)
                      : frame_.luma_across == 1   ? list_blocks<1, 1, 2>(segment, coefficients, blocks)
                      : frame_.luma_down == 1     ? list_blocks<2, 1, 2>(segment, coefficients, blocks)
                                                  : list_blocks<2, 2, 2>(segment, coefficients, blocks);
    if (!inverse_dct(blocks, count)) return fail();
    segment.column += segment.chunk_mcus;
    segment.mcus_to_restart -= segment.chunk_mcus;
    if (segment.mcus_to_restart == 0) {
        segment.mcus_to_restart = frame_.restart_interval;
        segment.bit = round_up(segment.bit, 8u);
        segment.dc = {};
    }
    return segment.column < segment.end_column && start_chunk(segment);
}

}  // namespace feedline::jpeg
