#include "image/pixels.h"

#include "cpu.h"

namespace feedline {
namespace {

template <int Depth>
FEEDLINE_INLINE void split_channels(const uint8_t* __restrict pixels, size_t count, uint8_t* __restrict red,
                                    uint8_t* __restrict green, uint8_t* __restrict blue) {
    for (size_t x = 0; x < count; ++x)
        red[x] = pixels[Depth * x], green[x] = pixels[Depth * x + 1], blue[x] = pixels[Depth * x + 2];
}

// Returns the address after the highest pixel. Either stride may be negative.
const uint8_t* end_of(const Planes& planes) {
    const int channel = planes.channel_stride > 0 ? planes.channels - 1 : 0;
    return planes.row(channel, planes.row_stride > 0 ? planes.height - 1 : 0) + planes.width;
}

}  // namespace

Planes InterleavedSource::rows(Span span, Buffer<uint8_t>& buffer) {
    const Planes target = Planes::in(buffer, channels(), {box_.x.count, span.count});
    const int width = pixels_.size.width, depth = pixels_.depth;
    // Rows of full width are contiguous in the source and in the target, so they are copied as one long row.
    const int rows_at_once = target.width == width ? span.count : 1;
    const size_t count = size_t(target.width) * rows_at_once;
    for (int y = 0; y < span.count; y += rows_at_once) {
        const uint8_t* const from =
            pixels_.data + (size_t(box_.y.first + span.first + y) * width + box_.x.first) * depth;
        if (depth == 1) {
            std::memcpy(target.row(0, y), from, count);
        } else if (depth == 3) {
            dispatch<split_channels<3>>(from, count, target.row(0, y), target.row(1, y), target.row(2, y));
        } else {
            dispatch<split_channels<4>>(from, count, target.row(0, y), target.row(1, y), target.row(2, y));
        }
    }
    return target;
}

Planes BorrowedSource::rows(Span span, Buffer<uint8_t>& buffer) {
    Planes part = planes_.rows({box_.y.first + span.first, span.count});
    part.origin += box_.x.first;
    part.width = box_.x.count;
    if (end_of(planes_) - end_of(part) >= ptrdiff_t(kSlack)) return part;
    const Planes copy = Planes::in(buffer, part.channels, {part.width, part.height});
    for (int channel = 0; channel < part.channels; ++channel) {
        for (int y = 0; y < part.height; ++y) std::memcpy(copy.row(channel, y), part.row(channel, y), part.width);
    }
    return copy;
}

}  // namespace feedline
