// Decodes one box of a baseline JPEG. A step that returns false declines the file.
#pragma once

#include "jpeg/entropy.h"

namespace feedline::jpeg {

// Each thread has one, and reuses it from file to file.
class Decoder final : public Source {
public:
    // `file` must outlive the decoding.
    bool open(Bytes file) { return read_frame(file, frame_); }
    const Frame& frame() const { return frame_; }

    bool read_scan() { return codebook_.prepare(frame_) && scan_.read(frame_); }
    const Scan& scan() const { return scan_; }

    // Checks the whole scan, and gives an index with a point for every MCU.
    bool walk(SeekIndex& index);
    // `box` must lie within the image. After this the decoder is the Source of its pixels.
    bool decode(SeekIndex index, Box box);

    int channels() const override { return frame_.component_count; }
    Planes rows(Span span, Buffer<uint8_t>& buffer) override;

private:
    void read(Segments& segments);
    void repeat_chroma_edges();
    const uint8_t* chroma_row(int plane, int y, uint8_t* scratch) const;

    Frame frame_;
    Scan scan_;
    Codebook codebook_;
    Box box_;
    Samples samples_;
    Buffer<SeekPoint> points_, guessed_points_;
    Buffer<uint8_t> luma_, chroma_, upsampled_;
    Buffer<int16_t> coefficients_;
};

}  // namespace feedline::jpeg
