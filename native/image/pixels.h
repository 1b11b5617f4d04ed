// Supplies a box of pixels that lie in somebody else's memory, where no byte past the end may be read.
#pragma once

#include "image/planes.h"

namespace feedline {

// Views contiguous pixels whose channels are interleaved, as NumPy and Pillow keep them.
struct Interleaved {
    const uint8_t* data;
    Size size;
    int depth;  // This counts the bytes of a pixel: 1 for grey, 3 for RGB, or 4 for RGB and an unused byte.

    int channels() const { return std::min(depth, 3); }
};

class InterleavedSource final : public Source {
public:
    InterleavedSource(const Interleaved& pixels, Box box) : pixels_(pixels), box_(box) {}

    int channels() const override { return pixels_.channels(); }
    Planes rows(Span span, Buffer<uint8_t>& buffer) override;

private:
    Interleaved pixels_;
    Box box_;
};

// Reads planes in place. Only rows that end within kSlack bytes of the end of the planes are copied.
class BorrowedSource final : public Source {
public:
    BorrowedSource(const Planes& planes, Box box) : planes_(planes), box_(box) {}

    int channels() const override { return planes_.channels; }
    Planes rows(Span span, Buffer<uint8_t>& buffer) override;

private:
    Planes planes_;
    Box box_;
};

}  // namespace feedline
