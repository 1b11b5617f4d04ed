#include "image/resize.h"

#include "transpose.h"

namespace feedline {
namespace {

constexpr int kSide = 16;  // This is both the number of rows in a strip and the number of bytes in a portable vector.
constexpr int32_t kHalf = 1 << (kWeightBits - 1);

using Square = uint8_t[kSide * kSide];

// Computes the weighted sums of `kSide` neighbouring values, over lines that are `stride` apart.
FEEDLINE_INLINE void weigh_lines(const Taps& taps, int output, const uint8_t* lines, ptrdiff_t stride,
                                 uint8_t* __restrict target) {
    const Span inputs = taps.inputs(output);
    int32_t sums[kSide];
    std::fill_n(sums, kSide, kHalf);
    for (int tap = 0; tap < inputs.count; ++tap) {
        const uint8_t* const line = lines + (inputs.first + tap) * stride;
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
                weigh_lines(taps, left + x, columns, kSide, square + kSide * x);
            transpose(square);
            for (int y = 0; y < source.height; ++y)
                std::memcpy(target.row(channel, y) + left, square + kSide * y, kSide);
        }
    }
}

void down_portable(const Taps& taps, const Planes source, const Planes target) {
    for (int channel = 0; channel < target.channels; ++channel) {
        for (int y = 0; y < target.height; ++y) {
            for (int x = 0; x < target.width; x += kSide) {
                weigh_lines(taps, y, source.row(channel, 0) + x, source.row_stride, target.row(channel, y) + x);
            }
        }
    }
}

}  // namespace

Planes Resizer::resize(Source& source, const Axis& x, const Axis& y, Buffer<uint8_t>& buffer) {
    const int height = y.support().count;
    Buffer<uint8_t>& first = y.changes() ? between_passes_ : buffer;
    const Planes narrowed = x.changes() ? resize_across(source, x, height, first) : source.rows({0, height}, first);
    return y.changes() ? resize_down(narrowed, y, buffer) : narrowed;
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
    if (use_avx2()) {
        across_avx2_.prepare(taps_);
        return each_strip([&](const auto&... arguments) { across_avx2_.run(arguments...); });
    }
#endif
    uint8_t* const columns = columns_.reserve(size_t(kSide) * round_up(x.support().count, kSide));
    return each_strip([&](const auto&... arguments) { across_portable(arguments..., columns); });
}

Planes Resizer::resize_down(const Planes& source, const Axis& y, Buffer<uint8_t>& buffer) {
    taps_.compute(y);
    const Planes target = Planes::in(buffer, source.channels, {source.width, y.wanted.count}, kRowAlignment);
#ifdef FEEDLINE_AVX2
    if (use_avx2()) {
        resize_down_avx2(taps_, source, target);
        return target;
    }
#endif
    down_portable(taps_, source, target);
    return target;
}

}  // namespace feedline
