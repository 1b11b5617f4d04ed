#include "image/resize.h"

namespace feedline {
namespace {

constexpr int kStripRows = 16;
constexpr int32_t kHalf = 1 << (kWeightBits - 1);

// The channels share each weight's load.
template <int Channels>
void across_portable(const Taps& taps, const Planes source, const Planes target) {
    for (int y = 0; y < source.height; ++y) {
        for (int x = 0; x < target.width; ++x) {
            const Span inputs = taps.inputs(x);
            const int32_t* const weights = taps.weights(x);
            int32_t sums[Channels];
            for (int32_t& sum : sums) sum = kHalf;
            for (int tap = 0; tap < inputs.count; ++tap) {
                for (int channel = 0; channel < Channels; ++channel)
                    sums[channel] += weights[tap] * source.row(channel, y)[inputs.first + tap];
            }
            for (int channel = 0; channel < Channels; ++channel)
                target.row(channel, y)[x] = clamp_to_byte(sums[channel] >> kWeightBits);
        }
    }
}

void down_portable(const Taps& taps, const Planes source, const Planes target, int32_t* __restrict sums) {
    for (int channel = 0; channel < target.channels; ++channel) {
        for (int y = 0; y < target.height; ++y) {
            const Span inputs = taps.inputs(y);
            std::fill_n(sums, target.width, kHalf);
            for (int tap = 0; tap < inputs.count; ++tap) {
                const uint8_t* const row = source.row(channel, inputs.first + tap);
                const int32_t weight = taps.weights(y)[tap];
                for (int x = 0; x < target.width; ++x) sums[x] += weight * row[x];
            }
            uint8_t* const row = target.row(channel, y);
            for (int x = 0; x < target.width; ++x) row[x] = clamp_to_byte(sums[x] >> kWeightBits);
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
        for (int top = 0; top < height; top += kStripRows) {
            const Span strip{top, std::min(kStripRows, height - top)};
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
    return each_strip(target.channels == 1 ? across_portable<1> : across_portable<3>);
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
    down_portable(taps_, source, target, sums_.reserve(target.width));
    return target;
}

}  // namespace feedline
