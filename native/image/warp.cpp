// The order of the floating-point operations is Pillow's throughout, and decides the pixels.
#include "image/warp.h"

#include <cmath>
#include <vector>

#include "cpu.h"

namespace feedline {
namespace {

using Matrix = std::array<double, 6>;

constexpr int kBorder = 2;
// Interpolation works on this many pixels of a row at a time, in simple loops that the compiler vectorises.
constexpr int kStretch = 256;

bool is_whole(double value) {
    return value == std::floor(value);
}

bool keeps_rows(const Matrix& m) {
    return m[3] == 0 && m[4] == 1 && is_whole(m[5]);
}

bool keeps_columns(const Matrix& m) {
    return m[0] == 1 && m[1] == 0 && is_whole(m[2]);
}

// Narrows `span` to the columns whose `place(column)` is from 0 up to `limit`. It changes by `slope` in each column.
template <class Place>
Span where_inside(Span span, double slope, double limit, Place place) {
    const double start = place(0);
    if (slope == 0) return 0 <= start && start < limit ? span : Span{};
    const auto crossing = [&](double edge) {
        const auto is_past = [&](int x) { return (place(x) >= edge) == (slope > 0); };
        // Rounding may leave the estimate a little off.
        int x = int(std::clamp<double>((edge - start) / slope, span.first, span.end()));
        while (x > span.first && is_past(x - 1)) --x;
        while (x < span.end() && !is_past(x)) ++x;
        return x;
    };
    const int one = crossing(0), other = crossing(limit);
    return {std::min(one, other), std::abs(one - other)};
}

void fill_around(Span inside, int y, const Warp& how, const Planes& target) {
    for (int channel = 0; channel < target.channels; ++channel) {
        std::memset(target.row(channel, y), how.fill[channel], inside.first);
        std::memset(target.row(channel, y) + inside.end(), how.fill[channel], target.width - inside.end());
    }
}

// Picks nearest pixels where rows stay rows and columns stay columns. Pillow adds up the steps here, errors and all.
void pick_along_axes(const Planes& source, const Warp& how, const Planes& target) {
    const Matrix& m = how.matrix;
    std::vector<int> columns;
    Span inside;
    bool is_shift = true;
    double place = m[2] + m[0] * 0.5;
    for (int x = 0; x < source.width; ++x, place += m[0]) {
        if (place < 0 || place >= source.width) continue;
        if (columns.empty()) inside.first = x;
        columns.push_back(int(place));
        is_shift &= columns.back() == columns.front() + inside.count++;
    }
    place = m[5] + m[4] * 0.5;
    for (int y = 0; y < source.height; ++y, place += m[4]) {
        const bool has_pixels = 0 <= place && place < source.height && !columns.empty();
        fill_around(has_pixels ? inside : Span{}, y, how, target);
        for (int channel = 0; has_pixels && channel < source.channels; ++channel) {
            const uint8_t* const from = source.row(channel, int(place));
            uint8_t* to = target.row(channel, y) + inside.first;
            if (is_shift) {
                std::memcpy(to, from + columns.front(), inside.count);
            } else {
                for (const int column : columns) *to++ = from[column];
            }
        }
    }
}

// Picks nearest pixels in fixed point, with 16 bits after the point.
template <int Channels>
void pick(const Planes source, const Warp& how, const Planes target) {
    const Matrix& m = how.matrix;
    const auto fixed = [](double value) { return int64_t(std::floor(value * 65536.0 + 0.5)); };
    const int64_t step_x = fixed(m[0]), step_y = fixed(m[3]);
    for (int y = 0; y < source.height; ++y) {
        const int64_t start_x = fixed(m[2] + m[0] * 0.5 + m[1] * 0.5) + y * fixed(m[1]);
        const int64_t start_y = fixed(m[5] + m[3] * 0.5 + m[4] * 0.5) + y * fixed(m[4]);
        const auto across = [=](int x) { return start_x + x * step_x; };
        const auto down = [=](int x) { return start_y + x * step_y; };
        Span inside = where_inside({0, source.width}, step_x, source.width * 65536.0, across);
        inside = where_inside(inside, step_y, source.height * 65536.0, down);
        fill_around(inside, y, how, target);
        for (int x = inside.first; x < inside.end(); ++x) {
            const uint8_t* const from = source.row(0, down(x) >> 16) + (across(x) >> 16);
            for (int channel = 0; channel < Channels; ++channel)
                target.row(channel, y)[x] = from[channel * source.channel_stride];
        }
    }
}

// Shears and shifts stay on a row or on a column, where the other pass would change nothing.
enum class Passes { kAcross, kDown, kBoth };

// Copies the source with its edges repeated, so that one load of four bytes gives a pixel's four taps, unchecked.
FEEDLINE_INLINE Planes taps_across(const Planes& source, Buffer<uint8_t>& scratch) {
    Planes taps = Planes::in(scratch, source.channels, {source.width + 2 * kBorder, source.height + 2 * kBorder});
    for (int channel = 0; channel < source.channels; ++channel) {
        for (int y = 0; y < taps.height; ++y) {
            const uint8_t* const from = source.row(channel, std::clamp(y - kBorder, 0, source.height - 1));
            uint8_t* const to = taps.row(channel, y);
            std::memset(to, from[0], kBorder);
            std::memcpy(to + kBorder, from, source.width);
            std::memset(to + kBorder + source.width, from[source.width - 1], kBorder);
        }
    }
    taps.origin += kBorder * taps.row_stride + kBorder - 1;
    return taps;
}

// Does the same for taps that lie in a column. Each pixel then has four bytes of its own, from row -1 on.
FEEDLINE_INLINE Planes taps_down(const Planes& source, Buffer<uint8_t>& scratch) {
    const int width = source.width;
    Planes taps = Planes::in(scratch, source.channels, {4 * width, source.height + 1});
    taps.origin += taps.row_stride;
    for (int channel = 0; channel < source.channels; ++channel) {
        for (int y = -1; y < source.height; ++y) {
            const auto row = [&](int step) { return source.row(channel, std::clamp(y + step, 0, source.height - 1)); };
            const uint8_t *const a = row(-1), *const b = row(0), *const c = row(1), *const d = row(2);
            uint8_t* __restrict const to = taps.row(channel, y);
            for (int x = 0; x < width; ++x)
                to[4 * x] = a[x], to[4 * x + 1] = b[x], to[4 * x + 2] = c[x], to[4 * x + 3] = d[x];
        }
    }
    return taps;
}

// Interpolates a fraction `at` of the way from b to c.
template <bool Cubic, class Number>
FEEDLINE_INLINE double between(Number a, Number b, Number c, Number d, double at) {
    if constexpr (!Cubic) return b + (c - b) * at;
    return b + at * ((c - a) + at * ((2 * (a - b) + c - d) + at * (b - a - c + d)));
}

template <bool Cubic>
FEEDLINE_INLINE void interpolate(const uint8_t* origin, const int* offsets, const double* at, int count,
                                 double* __restrict values) {
    uint32_t taps[kStretch];
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) taps[i] = load<uint32_t>(origin + offsets[i]);
    for (int i = 0; i < count; ++i) {
        const uint32_t four = taps[i];
        values[i] = between<Cubic, int>(four & 255, four >> 8 & 255, four >> 16 & 255, four >> 24, at[i]);
    }
}

// Says where one axis of a stretch's pixels comes from. `m` is that axis's row of the matrix.
FEEDLINE_INLINE double place(const double* m, int x, int y) {
    return m[0] * (x + 0.5) + m[1] * (y + 0.5) + m[2];
}

// Adds to each pixel's offset what it moves along one axis, and gives the fractions that are left.
FEEDLINE_INLINE void locate(const double* m, Span span, int y, int stride, int* __restrict offsets,
                            double* __restrict fractions) {
    for (int i = 0; i < span.count; ++i) {
        const double centre = place(m, span.first + i, y) - 0.5;
        // No centre is below -0.5, so this rounds down. GCC would vectorise neither floor nor a comparison.
        const int whole = int(centre + (std::copysign(0.5, centre) - 0.5));
        fractions[i] = centre - whole;
        offsets[i] += whole * stride;
    }
}

template <bool Cubic, Passes Which>
FEEDLINE_INLINE void warp_stretch(const Planes& taps, const Matrix& m, Span span, int y, const Planes& target) {
    const int count = span.count, stride = int(taps.row_stride);
    int offsets[kStretch];
    double across[kStretch], down[kStretch], values[kStretch];
    if constexpr (Which == Passes::kDown) {
        const int first = 4 * (span.first + int(m[2]));
        for (int i = 0; i < count; ++i) offsets[i] = first + 4 * i;
    } else {
        std::fill_n(offsets, count, Which == Passes::kAcross ? (y + int(m[5])) * stride : 0);
        locate(&m[0], span, y, 1, offsets, across);
    }
    if constexpr (Which != Passes::kAcross) locate(&m[3], span, y, stride, offsets, down);
    for (int channel = 0; channel < target.channels; ++channel) {
        if constexpr (Which == Passes::kBoth) {
            double rows[4][kStretch];
            for (int k = !Cubic; k < 3 + Cubic; ++k)
                interpolate<Cubic>(taps.row(channel, k - 1), offsets, across, count, rows[k]);
            for (int i = 0; i < count; ++i)
                values[i] = between<Cubic>(rows[!Cubic][i], rows[1][i], rows[2][i], rows[2 + Cubic][i], down[i]);
        } else {
            interpolate<Cubic>(taps.row(channel, 0), offsets, Which == Passes::kDown ? down : across, count, values);
        }
        uint8_t* __restrict const to = target.row(channel, y) + span.first;
        for (int i = 0; i < count; ++i) to[i] = clamp_to_byte(int(values[i]));
    }
}

template <bool Cubic, Passes Which>
FEEDLINE_INLINE void warp_rows(const Planes& source, const Warp& how, const Planes& target, Buffer<uint8_t>& scratch) {
    const Planes taps = Which == Passes::kDown ? taps_down(source, scratch) : taps_across(source, scratch);
    const Matrix m = how.matrix;
    for (int y = 0; y < source.height; ++y) {
        Span inside = where_inside({0, source.width}, m[0], source.width, [&](int x) { return place(&m[0], x, y); });
        inside = where_inside(inside, m[3], source.height, [&](int x) { return place(&m[3], x, y); });
        fill_around(inside, y, how, target);
        for (int x = inside.first; x < inside.end(); x += kStretch)
            warp_stretch<Cubic, Which>(taps, m, {x, std::min(kStretch, inside.end() - x)}, y, target);
    }
}

template <bool Cubic>
void warp_smoothly(const Planes& source, const Warp& how, const Planes& target, Buffer<uint8_t>& scratch) {
    if (keeps_rows(how.matrix)) return dispatch<warp_rows<Cubic, Passes::kAcross>>(source, how, target, scratch);
    if (keeps_columns(how.matrix)) return dispatch<warp_rows<Cubic, Passes::kDown>>(source, how, target, scratch);
    dispatch<warp_rows<Cubic, Passes::kBoth>>(source, how, target, scratch);
}

}  // namespace

bool can_warp(Size size, const Warp& how) {
    const Matrix& m = how.matrix;
    const double width = size.width + 2 * kBorder, height = size.height + 2 * kBorder;
    const auto reach = [&](int row) {
        return std::abs(m[row]) * width + std::abs(m[row + 1]) * height + std::abs(m[row + 2]);
    };
    // Near 2**15, Pillow's fixed point overflows, and it picks nearest pixels in another way.
    const double limit = how.filter == Filter::kNearest ? 32000 : 0x1p30;
    return reach(0) < limit && reach(3) < limit && width * height < 0x1p29;
}

void warp(const Planes& source, const Warp& how, const Planes& target, Buffer<uint8_t>& scratch) {
    const Matrix& m = how.matrix;
    const bool is_nearest = how.filter == Filter::kNearest || (keeps_rows(m) && keeps_columns(m));
    if (is_nearest && m[1] == 0 && m[3] == 0) return pick_along_axes(source, how, target);
    if (is_nearest) return source.channels == 1 ? pick<1>(source, how, target) : pick<3>(source, how, target);
    if (how.filter == Filter::kBicubic) return warp_smoothly<true>(source, how, target, scratch);
    warp_smoothly<false>(source, how, target, scratch);
}

}  // namespace feedline
