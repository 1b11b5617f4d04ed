// Pillow approximates a Gaussian by three passes of an extended box filter along the rows, and three along the columns
// (Gwosdek and others, "Theoretical foundations of Gaussian convolution by extended box filtering", 2011). Each pass
// rounds to bytes. Here a strip of rows or columns goes through all three passes side by side, one in each vector lane.
#include "colour/blur.h"

#include <cmath>

#include "avx2.h"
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

// Beyond its ends, a strip repeats its first and last lines.
FEEDLINE_INLINE const uint16_t* line_of(const uint16_t* strip, int length, int index) {
    return strip + ptrdiff_t(std::clamp(index, 0, length - 1)) * kLanes;
}

// Sums the inner pixels of a box that is centred on the line before the first.
template <class Sum>
FEEDLINE_INLINE void first_sums(const uint16_t* strip, int length, int reach, Sum* __restrict sums) {
    const int within = std::min(reach, length);
    const uint16_t* const last = line_of(strip, length, length);
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] = strip[lane] * (reach + 1) + last[lane] * (reach - within);
    for (int index = 0; index < within; ++index, strip += kLanes) {
#pragma GCC unroll 1
        for (int lane = 0; lane < kLanes; ++lane) sums[lane] += strip[lane];
    }
}

// If this were inlined, GCC would merge the loops of two lines into one that it cannot vectorise.
__attribute__((noinline)) void advance_box(const uint16_t* before, const uint16_t* entering, const uint16_t* after,
                                           const ExtendedBox box, uint32_t* __restrict sums, uint16_t* __restrict out) {
    for (int lane = 0; lane < kLanes; ++lane) {
        sums[lane] += int16_t(entering[lane] - before[lane]);
        const uint16_t ends = before[lane] + after[lane];
        out[lane] = (sums[lane] * box.inner + ends * box.outer + (1 << 23)) >> 24;
    }
}

void pass_portably(const uint16_t* in, int length, const ExtendedBox box, uint16_t* out) {
    uint32_t sums[kLanes];
    first_sums(in, length, box.reach, sums);
    for (int index = 0; index < length; ++index, out += kLanes) {
        advance_box(line_of(in, length, index - box.reach - 1), line_of(in, length, index + box.reach),
                    line_of(in, length, index + box.reach + 1), box, sums, out);
    }
}

#ifdef FEEDLINE_AVX2
// Holds 32-bit numbers as 16-bit halves, of which a vector has twice as many.
struct Halves {
    __m256i high, low;
};

FEEDLINE_AVX2_INLINE Halves halves_of(uint32_t number) {
    return {_mm256_set1_epi16(int16_t(number >> 16)), _mm256_set1_epi16(int16_t(number))};
}

FEEDLINE_AVX2_INLINE Halves weigh_sums(__m256i sums, const Halves& weight) {
    return {_mm256_add_epi16(_mm256_mullo_epi16(sums, weight.high), _mm256_mulhi_epu16(sums, weight.low)),
            _mm256_mullo_epi16(sums, weight.low)};
}

// Returns (first + second + 2**23) >> 24.
FEEDLINE_AVX2_INLINE __m256i rounded_level(const Halves& first, const Halves& second) {
    // This is -1 where the low halves have no carry, and 0 where they have one.
    const __m256i no_carry =
        _mm256_cmpeq_epi16(_mm256_add_epi16(first.low, second.low), _mm256_adds_epu16(first.low, second.low));
    const __m256i high = _mm256_add_epi16(_mm256_add_epi16(first.high, second.high), no_carry);
    return _mm256_srli_epi16(_mm256_add_epi16(high, _mm256_set1_epi16(129)), 8);
}

// The box must have short sums.
FEEDLINE_AVX2 void pass_with_avx2(const uint16_t* in, int length, const ExtendedBox box, uint16_t* out) {
    static_assert(kLanes == 2 * 16);
    uint16_t first[kLanes];
    first_sums(in, length, box.reach, first);
    __m256i sums[2] = {load_256(first), load_256(first + 16)};
    const Halves inner = halves_of(box.inner), outer = halves_of(box.outer);
    const uint16_t* entering = line_of(in, length, box.reach);
    for (int index = 0; index < length; ++index, out += kLanes) {
        const uint16_t* const before = in + ptrdiff_t(std::max(index - box.reach - 1, 0)) * kLanes;
        const uint16_t* const after = in + ptrdiff_t(std::min(index + box.reach + 1, length - 1)) * kLanes;
        for (int half = 0; half < 2; ++half) {
            const __m256i leaving = load_256(before + 16 * half);
            sums[half] = _mm256_add_epi16(sums[half], _mm256_sub_epi16(load_256(entering + 16 * half), leaving));
            const __m256i ends = _mm256_add_epi16(leaving, load_256(after + 16 * half));
            store_256(out + 16 * half, rounded_level(weigh_sums(sums[half], inner), weigh_sums(ends, outer)));
        }
        entering = after;
    }
}
#endif

void box_pass(const uint16_t* in, int length, const ExtendedBox& box, uint16_t* out) {
#ifdef FEEDLINE_AVX2
    if (use_avx2() && box.has_short_sums()) return pass_with_avx2(in, length, box, out);
#endif
    pass_portably(in, length, box, out);
}

// The result is in `other`, and `strip` is overwritten.
void blur_strip(uint16_t* strip, int length, const ExtendedBox& box, uint16_t* other) {
    static_assert(kPasses % 2 == 1);
    for (int pass = 0; pass < kPasses; ++pass, std::swap(strip, other)) box_pass(strip, length, box, other);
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
        blur_strip(strip, source.width, box, other);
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
        blur_strip(strip, source.height, box, other);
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
