// Pillow approximates a Gaussian by three passes of an extended box filter along the rows, and three along the columns
// (Gwosdek and others, "Theoretical foundations of Gaussian convolution by extended box filtering", 2011). Each pass
// rounds to bytes. Here a strip of rows or columns goes through all three passes side by side, one in each vector lane.
#include "colour/blur.h"

#include <cmath>

#include "colour/runs.h"
#include "transpose.h"

namespace feedline::colour {
namespace {

constexpr int kPasses = 3;
// A strip is a sequence of lines, and a line has one pixel from each of this many rows or columns.
constexpr int kLanes = 32;
constexpr int kTile = 16;

// The pixels within `reach` have the inner weight, and the next one on each side has the outer. Weights sum to 2**24.
struct ExtendedBox {
    int reach;
    uint32_t inner, outer;

    // Which steps are float and which are double decides the last bit of the weights, so they are as in Pillow.
    explicit ExtendedBox(float deviation) {
        const float variance = deviation * deviation / kPasses;
        const float length = std::sqrt(12.0 * variance + 1.0);
        const float whole = std::floor((length - 1.0) / 2.0);
        const float excess = (2 * whole + 1) * (whole * (whole + 1) - 3 * variance);
        const float radius = whole + excess / (6 * (variance - (whole + 1) * (whole + 1)));
        reach = int(radius);
        inner = uint32_t(float(1 << 24) / (radius * 2 + 1));
        outer = ((1 << 24) - (2 * reach + 1) * inner) / 2;
    }

    bool changes_nothing() const { return inner == 1 << 24; }
    bool has_short_sums() const { return 255 * (2 * reach + 1) <= UINT16_MAX; }
};

// Turns the sum of the inner pixels and that of the two outer ones into a level.
struct LongSums {
    using Sum = uint32_t;
    uint32_t inner, outer;

    explicit LongSums(const ExtendedBox& box) : inner(box.inner), outer(box.outer) {}

    FEEDLINE_INLINE uint16_t level(Sum inside, uint16_t ends) const {
        return (inside * inner + ends * outer + (1 << 23)) >> 24;
    }
};

// Does the same in 16-bit halves, of which a vector holds twice as many.
struct ShortSums {
    using Sum = uint16_t;
    uint16_t inner_high, inner_low, outer_high, outer_low;

    explicit ShortSums(const ExtendedBox& box)
        : inner_high(box.inner >> 16), inner_low(box.inner), outer_high(box.outer >> 16), outer_low(box.outer) {}

    FEEDLINE_INLINE uint16_t level(Sum inside, uint16_t ends) const {
        const uint16_t first = uint32_t(inside) * inner_low, low = first + uint32_t(ends) * outer_low;
        const uint16_t high = inside * inner_high + ends * outer_high + multiply_high(inside, inner_low) +
                              multiply_high(ends, outer_low) + (low < first);
        return uint16_t(high + 128) >> 8;
    }
};

// Beyond its ends, a strip repeats its first and last lines.
template <class Sums>
FEEDLINE_INLINE void box_pass(const uint16_t* __restrict in, int length, int reach, const Sums sums,
                              uint16_t* __restrict out) {
    const auto line = [&](int index) { return in + ptrdiff_t(std::clamp(index, 0, length - 1)) * kLanes; };
    // The box starts centred on the line before the first.
    const int within = std::min(reach, length);
    typename Sums::Sum inside[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
        inside[lane] = in[lane] * uint32_t(reach + 1) + line(length)[lane] * uint32_t(reach - within);
    for (int index = 0; index < within; ++index) {
        for (int lane = 0; lane < kLanes; ++lane) inside[lane] += line(index)[lane];
    }
    const uint16_t* entering = line(reach);
    for (int index = 0; index < length; ++index, out += kLanes) {
        const uint16_t *const before = line(index - reach - 1), *const after = line(index + reach + 1);
        for (int lane = 0; lane < kLanes; ++lane) {
            inside[lane] += entering[lane] - before[lane];
            out[lane] = sums.level(inside[lane], before[lane] + after[lane]);
        }
        entering = after;
    }
}

// The result is in `other`, and `strip` is overwritten.
FEEDLINE_INLINE void blur_strip(uint16_t* strip, int length, const ExtendedBox& box, uint16_t* other) {
    static_assert(kPasses % 2 == 1);
    for (int pass = 0; pass < kPasses; ++pass, std::swap(strip, other)) {
        if (box.has_short_sums()) {
            box_pass(strip, length, box.reach, ShortSums(box), other);
        } else {
            box_pass(strip, length, box.reach, LongSums(box), other);
        }
    }
}

// Copies a few bytes. All but the last call along a row have the full count, for which a single move does.
template <int Full>
FEEDLINE_INLINE void copy_up_to(const uint8_t* from, int count, uint8_t* to) {
    if (count >= Full) {
        std::memcpy(to, from, Full);
    } else {
        std::memcpy(to, from, count);
    }
}

// `rows` has at most kLanes rows. The strip is filled to a whole number of tiles, and unused lanes hold zero.
FEEDLINE_INLINE void read_rows(const Planes rows, int channel, uint16_t* __restrict strip) {
    for (int x = 0; x < rows.width; x += kTile, strip += kTile * kLanes) {
        for (int top = 0; top < kLanes; top += kTile) {
            uint8_t tile[kTile * kTile];
            if (rows.width - x < kTile || rows.height - top < kTile) std::memset(tile, 0, sizeof tile);
            for (int y = 0; y < std::min(kTile, rows.height - top); ++y)
                copy_up_to<kTile>(rows.row(channel, top + y) + x, rows.width - x, tile + y * kTile);
            transpose(tile);
            for (int line = 0; line < kTile; ++line) {
#pragma GCC unroll 1
                for (int y = 0; y < kTile; ++y) strip[line * kLanes + top + y] = tile[line * kTile + y];
            }
        }
    }
}

FEEDLINE_INLINE void write_rows(const uint16_t* __restrict strip, const Planes rows, int channel) {
    for (int x = 0; x < rows.width; x += kTile, strip += kTile * kLanes) {
        for (int top = 0; top < rows.height; top += kTile) {
            uint8_t tile[kTile * kTile];
            for (int line = 0; line < kTile; ++line) {
#pragma GCC unroll 1
                for (int y = 0; y < kTile; ++y) tile[line * kTile + y] = strip[line * kLanes + top + y];
            }
            transpose(tile);
            for (int y = 0; y < std::min(kTile, rows.height - top); ++y)
                copy_up_to<kTile>(tile + y * kTile, rows.width - x, rows.row(channel, top + y) + x);
        }
    }
}

FEEDLINE_INLINE void blur_rows(const Planes source, int channel, const ExtendedBox& box, const Planes target,
                               uint16_t* strip, uint16_t* other) {
    // The last tile may reach past the lines that the passes write.
    std::fill(other + ptrdiff_t(source.width) * kLanes, other + ptrdiff_t(round_up(source.width, kTile)) * kLanes, 0);
    for (int y = 0; y < source.height; y += kLanes) {
        const Span span{y, std::min(kLanes, source.height - y)};
        read_rows(source.rows(span), channel, strip);
        dispatch<blur_strip>(strip, source.width, box, other);
        write_rows(other, target.rows(span), channel);
    }
}

// The source may be the target.
FEEDLINE_INLINE void blur_columns(const Planes source, int channel, const ExtendedBox& box, const Planes target,
                                  uint16_t* strip, uint16_t* other) {
    for (int x = 0; x < source.width; x += kLanes) {
        uint8_t line[kLanes] = {};
        for (ptrdiff_t y = 0; y < source.height; ++y) {
            copy_up_to<kLanes>(source.row(channel, y) + x, source.width - x, line);
            for (int lane = 0; lane < kLanes; ++lane) strip[y * kLanes + lane] = line[lane];
        }
        dispatch<blur_strip>(strip, source.height, box, other);
        for (ptrdiff_t y = 0; y < source.height; ++y) {
            for (int lane = 0; lane < kLanes; ++lane) line[lane] = other[y * kLanes + lane];
            copy_up_to<kLanes>(line, source.width - x, target.row(channel, y) + x);
        }
    }
}

}  // namespace

void gaussian_blur(const Planes& source, float x_radius, float y_radius, const Planes& target,
                   Buffer<uint16_t>& scratch) {
    const ExtendedBox across(x_radius), down(y_radius);
    if (across.changes_nothing() && down.changes_nothing()) return copy_planes(source, target);
    const size_t strip_size = size_t(round_up(std::max(source.width, source.height), kTile)) * kLanes;
    uint16_t *const strip = scratch.reserve(2 * strip_size), *const other = strip + strip_size;
    for (int channel = 0; channel < source.channels; ++channel) {
        if (!across.changes_nothing()) dispatch<blur_rows>(source, channel, across, target, strip, other);
        if (!down.changes_nothing())
            dispatch<blur_columns>(across.changes_nothing() ? source : target, channel, down, target, strip, other);
    }
}

}  // namespace feedline::colour
