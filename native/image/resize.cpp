#include "image/resize.h"

#include "transpose.h"

namespace feedline {
namespace {

constexpr int kSide = 16;  // This is both the number of rows in a strip and the number of bytes in a portable vector.
constexpr int32_t kHalf = 1 << (kWeightBits - 1);
// The vertical pass asks its source for about this many bytes at a time, so that they stay in the cache.
constexpr int kBandBytes = 256 << 10;
// Neighbouring bands share some rows. A band spans at least this many filters, so that they are a small part of it.
constexpr int kFiltersInBand = 8;

using Square = uint8_t[kSide * kSide];

// Computes the weighted sums of `kSide` neighbouring values, over lines that are `stride` apart.
FEEDLINE_INLINE void weigh_lines(const Taps& taps, int output, const uint8_t* first_line, ptrdiff_t stride,
                                 uint8_t* __restrict target) {
    const Span inputs = taps.inputs(output);
    int32_t sums[kSide];
    std::fill_n(sums, kSide, kHalf);
    for (int tap = 0; tap < inputs.count; ++tap) {
        const uint8_t* const line = first_line + tap * stride;
        const int32_t weight = taps.weights(output)[tap];
#pragma GCC unroll 1
        for (int lane = 0; lane < kSide; ++lane) sums[lane] += weight * line[lane];
    }
#pragma GCC unroll 1
    for (int lane = 0; lane < kSide; ++lane) target[lane] = clamp_to_byte(sums[lane] >> kWeightBits);
}

// Transposes a strip, so that each weight serves all of its rows at once.
void across_portable(const Taps& taps, const Planes source, const Planes target, uint8_t* columns) {
    for (int channel = 0; channel < source.channels; ++channel) {
        Square square = {};
        for (int left = 0; left < source.width; left += kSide) {
            for (int y = 0; y < source.height; ++y)
                std::memcpy(square + kSide * y, source.row(channel, y) + left, kSide);
            transpose(square);
            std::memcpy(columns + kSide * left, square, sizeof square);
        }
        for (int left = 0; left < target.width; left += kSide) {
            for (int x = 0; x < std::min(kSide, target.width - left); ++x)
                weigh_lines(taps, left + x, columns + kSide * taps.inputs(left + x).first, kSide, square + kSide * x);
            transpose(square);
            for (int y = 0; y < source.height; ++y)
                std::memcpy(target.row(channel, y) + left, square + kSide * y, kSide);
        }
    }
}

// Computes the rows `outputs` of `target`. `source` starts at the first input of the first of them.
void down_portable(const Taps& taps, Span outputs, const Planes source, const Planes target) {
    for (int channel = 0; channel < target.channels; ++channel) {
        for (int y = outputs.first; y < outputs.end(); ++y) {
            const uint8_t* const first = source.row(channel, taps.inputs(y).first - taps.inputs(outputs.first).first);
            for (int x = 0; x < target.width; x += kSide)
                weigh_lines(taps, y, first + x, source.row_stride, target.row(channel, y) + x);
        }
    }
}

}  // namespace

Planes Resizer::resize(Source& source, const Axis& x, const Axis& y, bool height_first, Buffer<uint8_t>& buffer) {
    if (!y.changes()) return resize_across(source, x, y.wanted.count, buffer);
    if (!x.changes()) return resize_down(source, y, x.wanted.count, buffer);
    if (height_first) {
        PlanesSource halfway(resize_down(source, y, x.support().count, between_passes_));
        return resize_across(halfway, x, y.wanted.count, buffer);
    }
    PlanesSource halfway(resize_across(source, x, y.support().count, between_passes_));
    return resize_down(halfway, y, x.wanted.count, buffer);
}

Planes Resizer::resize_across(Source& source, const Axis& x, int height, Buffer<uint8_t>& buffer) {
    taps_.compute(x);
    const Planes target = Planes::in(buffer, source.channels(), {x.wanted.count, height}, kRowAlignment);
    const auto each_strip = [&](auto pass) {
        for (int top = 0; top < height; top += kSide) {
            const Span strip{top, std::min(kSide, height - top)};
            pass(taps_, source.rows(strip, strip_), target.rows(strip));
        }
        return target;
    };
#ifdef FEEDLINE_AVX2
    if (use_avx512() && across_avx512_.prepare(taps_))
        return each_strip([&](const auto&... arguments) { across_avx512_.run(arguments...); });
    if (use_avx2()) {
        across_avx2_.prepare(taps_);
        return each_strip([&](const auto&... arguments) { across_avx2_.run(arguments...); });
    }
#endif
#ifdef FEEDLINE_NEON
    if (use_neon()) {
        across_neon_.prepare(taps_);
        return each_strip([&](const auto&... arguments) { across_neon_.run(arguments...); });
    }
#endif
    uint8_t* const columns = columns_.reserve(size_t(kSide) * round_up(x.support().count, kSide));
    return each_strip([&](const auto&... arguments) { across_portable(arguments..., columns); });
}

Planes Resizer::resize_down(Source& source, const Axis& y, int width, Buffer<uint8_t>& buffer) {
    taps_.compute(y);
    const Planes target = Planes::in(buffer, source.channels(), {width, y.wanted.count}, kRowAlignment);
    const int most_rows = std::max(kBandBytes / (width * target.channels), kFiltersInBand * taps_.width());
    for (Span outputs; outputs.end() < target.height;) {
        outputs = {outputs.end(), 1};
        const int top = taps_.inputs(outputs.first).first;
        while (outputs.end() < target.height && taps_.inputs(outputs.end()).end() - top <= most_rows) ++outputs.count;
        const Planes band = source.rows({top, taps_.inputs(outputs.end() - 1).end() - top}, strip_);
#ifdef FEEDLINE_AVX2
        if (use_avx2()) {
            (use_avx512() ? resize_down_avx512 : resize_down_avx2)(taps_, outputs, band, target, down_weights_);
            continue;
        }
#endif
#ifdef FEEDLINE_NEON
        if (use_neon()) {
            resize_down_neon(taps_, outputs, band, target);
            continue;
        }
#endif
        down_portable(taps_, outputs, band, target);
    }
    return target;
}

}  // namespace feedline
