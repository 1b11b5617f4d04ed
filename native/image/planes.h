// Defines pixels with one plane per channel, which is how every stage passes them on.
#pragma once

#include <array>

#include "buffer.h"

namespace feedline {

struct Size {
    int width = 0, height = 0;
};

// Describes a range of columns or of rows.
struct Span {
    int first = 0, count = 0;

    int end() const { return first + count; }
};

struct Box {
    Span x, y;

    Size size() const { return {x.count, y.count}; }
};

// Unless a function says otherwise, this views a Buffer, so that kSlack bytes after any row can be read.
struct Planes {
    uint8_t* origin = nullptr;
    int channels = 0, width = 0, height = 0;
    ptrdiff_t row_stride = 0, channel_stride = 0;

    // Rows are `alignment` bytes apart, or a multiple of it.
    static Planes in(Buffer<uint8_t>& buffer, int channels, Size size, int alignment = 1) {
        const ptrdiff_t row_stride = round_up(size.width, alignment), plane = row_stride * size.height;
        // A single plane stands for every channel, so that a grey image is resized only once.
        return {buffer.reserve(plane * channels), channels, size.width, size.height, row_stride,
                channels > 1 ? plane : 0};
    }

    uint8_t* row(int channel, int y) const { return origin + channel * channel_stride + y * row_stride; }
    Planes rows(Span span) const {
        return {row(0, span.first), channels, width, span.count, row_stride, channel_stride};
    }
    Planes upside_down() const { return {row(0, height - 1), channels, width, height, -row_stride, channel_stride}; }
};

inline uint8_t clamp_to_byte(int16_t value) {
    return static_cast<uint8_t>(std::min<int16_t>(std::max<int16_t>(value, 0), 255));
}

// Supplies the wanted box of an image a few rows at a time, so that they are still in the cache when they are used.
class Source {
public:
    virtual int channels() const = 0;
    // Rows count from the top of the box. They are in `buffer`, unless the source has them as planes already.
    virtual Planes rows(Span span, Buffer<uint8_t>& buffer) = 0;

protected:
    ~Source() = default;
};

class PlanesSource final : public Source {
public:
    explicit PlanesSource(const Planes& planes) : planes_(planes) {}

    int channels() const override { return planes_.channels; }
    Planes rows(Span span, Buffer<uint8_t>&) override { return planes_.rows(span); }

private:
    Planes planes_;
};

}  // namespace feedline
