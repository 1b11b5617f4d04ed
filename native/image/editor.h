// Applies a plan's edits, computing at each stage only the pixels that the result depends on.
#pragma once

#include "image/resize.h"

namespace feedline {

// Each thread has one, and reuses it from image to image.
class Editor {
public:
    // Draws the edits for an image. Returns false if the geometry does not suit it.
    bool plan(const Geometry& geometry, Size size, uint64_t key);

    Box source_box() const { return boxes_.front(); }
    Size result_size() const { return plan_.sizes.back(); }

    // `source` must hold source_box(). The result is valid until the next call. It may have one plane for all
    // `channels`.
    Planes apply(Source& source, int channels);

private:
    Plan plan_;
    std::vector<Box> boxes_;  // These are the parts that are needed of each of the plan's sizes.
    Resizer resizer_;
    std::array<Buffer<uint8_t>, 2> buffers_;
};

}  // namespace feedline
