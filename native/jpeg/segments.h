// Deals a rectangle of MCUs out to the lanes of a reader, and turns the coefficients that they read into samples.
#pragma once

#include "jpeg/idct.h"
#include "jpeg/lanes.h"
#include "jpeg/markers.h"

namespace feedline::jpeg {

// points[i] is where MCU i * spacing starts. Wrong points give wrong pixels, but touch no wrong memory.
struct SeekIndex {
    const SeekPoint* points = nullptr;
    int spacing = 1;
};

// Holds the samples of a rectangle of MCUs.
struct Samples {
    Box mcus;
    Planes luma, chroma;
};

constexpr int kMostChunkBlocks = 24;

// A segment is a run of MCUs in one row that starts at a seek point. A lane reads it a chunk at a time.
struct Segment {
    uint32_t bit;
    std::array<uint16_t, 3> dc;
    // These place the chunk's first MCU within the rectangle. The column is negative between the seek point and the
    // rectangle.
    int row, column;
    int end_column, chunk_mcus, mcus_to_restart;
};

class Segments {
public:
    // Luma blocks that lie outside `pixels` are left out.
    Segments(const Frame& frame, const Scan& scan, SeekIndex index, Box pixels, const Samples& samples);

    // Returns about how many segments there would be with split rows.
    int count_if_split(int chunk_blocks) const;
    // This must come before start(). Split rows give segments of about one chunk, as far as the seek points allow.
    void divide(int chunk_blocks, bool split_rows);

    // Starts the first chunk of a new segment, or returns false if there is none.
    bool start(Segment& segment);
    // Takes the coefficients of the chunk that ends at `segment.bit`. Starts the next chunk, or returns false if the
    // segment is over.
    bool finish_chunk(Segment& segment, int16_t* coefficients);
    int chunk_blocks(const Segment& segment) const { return segment.chunk_mcus * frame_.blocks_per_mcu(); }

    // After this, no segment starts. It returns false.
    bool fail() { return !(failed_ = true); }
    bool failed() const { return failed_; }

private:
    int mcus_in_split_segment(int chunk_blocks) const;
    bool start_chunk(Segment& segment);
    template <int Across, int Down, int Chroma>
    int list_blocks(Segment& segment, int16_t* coefficients, Block* blocks) const;

    Quantiser quantisers_[3];
    const Frame& frame_;
    const Scan& scan_;
    const SeekIndex index_;
    const Samples samples_;
    const Span luma_columns_, luma_rows_;
    int most_chunk_mcus_ = 0, most_segment_mcus_ = 0;
    int next_row_ = 0, next_column_ = 0;
    bool failed_ = false;
};

}  // namespace feedline::jpeg
