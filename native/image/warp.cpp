#include "image/warp.h"

#include <cmath>
#include <cstring>
#include <memory>

#include "cpu.h"

namespace feedline {
namespace {

// Each channel has a lane. Lane c keeps its byte in place, so it is 256^c times too large, which changes no rounding.
using Whole = int32_t __attribute__((vector_size(16)));
using Real = double __attribute__((vector_size(32)));

constexpr int kBorder = 2;

// Holds a copy of the image with its edges repeated, so that no tap needs a bounds check.
class Bordered {
public:
    Bordered(const uint8_t* pixels, Size size, int channels)
        : stride((size.width + 2 * kBorder) * ptrdiff_t(channels)),
          bytes_(new uint8_t[stride * (size.height + 2 * kBorder) + sizeof(int32_t)]()) {
        const size_t row_bytes = size_t(size.width) * channels;
        origin = bytes_.get() + kBorder * (stride + channels);
        for (int y = -kBorder; y < size.height + kBorder; ++y) {
            const uint8_t* const from = pixels + std::clamp(y, 0, size.height - 1) * row_bytes;
            uint8_t* const to = origin + y * stride;
            std::memcpy(to, from, row_bytes);
            for (int x = 0; x < kBorder; ++x) {
                std::memcpy(to - (x + 1) * channels, from, channels);
                std::memcpy(to + row_bytes + x * channels, from + row_bytes - channels, channels);
            }
        }
    }

    const ptrdiff_t stride;
    uint8_t* origin;

private:
    std::unique_ptr<uint8_t[]> bytes_;
};

FEEDLINE_INLINE Whole tap(const uint8_t* pixel) {
    int32_t bytes;
    std::memcpy(&bytes, pixel, sizeof bytes);
    return bytes & Whole{0xFF, 0xFF00, 0xFF0000, 0};
}

// Results go by reference, since how a vector of 32 bytes is returned depends on the instruction set.
FEEDLINE_INLINE void widen(const Whole& value, Real& result) {
    result = Real{double(value[0]), double(value[1]), double(value[2]), double(value[3])};
}

FEEDLINE_INLINE void widen(const Real& value, Real& result) {
    result = value;
}

// Interpolates a fraction `at` of the way from b to c. The order of the operations is Pillow's, and decides the pixels.
template <bool Cubic, class Lanes>
FEEDLINE_INLINE void between(const Lanes& a, const Lanes& b, const Lanes& c, const Lanes& d, double at, Real& result) {
    Real constant, linear, square, cube;
    widen(b, constant);
    if constexpr (Cubic) {
        widen(c - a, linear);
        widen((a - b) + (a - b) + c - d, square);
        widen(b - a - c + d, cube);
        result = constant + at * (linear + at * (square + at * cube));
    } else {
        widen(c - b, linear);
        result = constant + linear * at;
    }
}

template <bool Cubic>
FEEDLINE_INLINE void along(const uint8_t* pixel, ptrdiff_t step, double at, Real& result) {
    between<Cubic>(tap(pixel - step), tap(pixel), tap(pixel + step), tap(pixel + 2 * step), at, result);
}

// Says where the pixels of a part of one row come from. This is computed apart from the sampling, so that the compiler
// vectorises it.
struct Stretch {
    static constexpr int kLength = 64;
    double x[kLength], y[kLength], across[kLength], down[kLength];
    int column[kLength], row[kLength];

    FEEDLINE_INLINE Stretch(const std::array<double, 6>& m, int first, int result_row) {
        for (int i = 0; i < kLength; ++i) {
            x[i] = m[0] * (first + i + 0.5) + m[1] * (result_row + 0.5) + m[2];
            y[i] = m[3] * (first + i + 0.5) + m[4] * (result_row + 0.5) + m[5];
        }
        split(x, column, across);
        split(y, row, down);
    }

    static FEEDLINE_INLINE void split(const double* places, int* wholes, double* fractions) {
        for (int i = 0; i < kLength; ++i) {
            const double place = places[i] - 0.5;
            const int truncated = int(place);
            wholes[i] = truncated - (place < truncated);
            fractions[i] = place - wholes[i];
        }
    }
};

template <bool Cubic, int Channels>
FEEDLINE_INLINE void warp_pixels(const Bordered& source, const Size size, const Warp how, uint8_t* __restrict target) {
    const uint8_t* const origin = source.origin;
    const ptrdiff_t stride = source.stride;
    for (int y = 0; y < size.height; ++y) {
        for (int first = 0; first < size.width; first += Stretch::kLength) {
            const Stretch from(how.matrix, first, y);
            const int count = std::min(Stretch::kLength, size.width - first);
            for (int i = 0; i < count; ++i, target += Channels) {
                if (from.x[i] < 0 || from.x[i] >= size.width || from.y[i] < 0 || from.y[i] >= size.height) {
                    std::memcpy(target, how.fill.data(), Channels);
                    continue;
                }
                const uint8_t* const pixel = origin + from.row[i] * stride + from.column[i] * Channels;
                Real value;
                // Shears and shifts stay on a row or on a column, where the other pass changes nothing.
                if (from.down[i] == 0) {
                    along<Cubic>(pixel, Channels, from.across[i], value);
                } else if (from.across[i] == 0) {
                    along<Cubic>(pixel, stride, from.down[i], value);
                } else {
                    Real rows[4];
#pragma GCC unroll 4
                    for (int k = 0; k < 4; ++k)
                        along<Cubic>(pixel + (k - 1) * stride, Channels, from.across[i], rows[k]);
                    between<Cubic>(rows[0], rows[1], rows[2], rows[3], from.down[i], value);
                }
                const Whole largest{0xFF, 0xFF00, 0xFF0000, 0};
                Whole level = __builtin_convertvector(value, Whole);
                level = ((level & (level > 0)) | (level > largest)) & largest;
                const int32_t bytes = level[0] | level[1] | level[2];
                std::memcpy(target, &bytes, Channels);
            }
        }
    }
}

template <bool Cubic>
void warp_with(const Bordered& source, Size size, int channels, const Warp& how, uint8_t* target) {
    if (channels == 1) return dispatch<warp_pixels<Cubic, 1>>(source, size, how, target);
    dispatch<warp_pixels<Cubic, 3>>(source, size, how, target);
}

}  // namespace

bool can_warp(Size size, const Warp& how) {
    const auto& m = how.matrix;
    const double width = size.width + Stretch::kLength, height = size.height;
    const auto reach = [&](int row) {
        return std::abs(m[row]) * width + std::abs(m[row + 1]) * height + std::abs(m[row + 2]);
    };
    return reach(0) < 0x1p30 && reach(3) < 0x1p30;
}

void warp(const uint8_t* source, Size size, int channels, const Warp& how, uint8_t* target) {
    const Bordered bordered(source, size, channels);
    if (how.filter == Filter::kBicubic) return warp_with<true>(bordered, size, channels, how, target);
    warp_with<false>(bordered, size, channels, how, target);
}

}  // namespace feedline
