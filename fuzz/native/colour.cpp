// Runs a colour kernel on any pixels. It must touch no wrong memory, and must give the same bytes with either
// instruction set and in any layout.
#include <cmath>

#include "choices.h"
#include "colour/blend.h"
#include "colour/blur.h"
#include "colour/hsv.h"
#include "colour/levels.h"
#include "colour/smooth.h"
#include "image/warp.h"

using namespace feedline;
using namespace feedline::colour;
using namespace feedline::fuzz;

namespace {

enum Kernel {
    kBlend,
    kBrightness,
    kContrast,
    kSaturation,
    kGrey,
    kToHsv,
    kToRgb,
    kHue,
    kMap,
    kCount,
    kAutoContrast,
    kEqualize,
    kSmooth,
    kWarp,
    kBlur,
    kKernels
};

struct Call {
    uint8_t kernel, flags, width, height, gap, shift;
    uint16_t scale;
    float numbers[2];

    Kernel which() const { return Kernel(kernel % kKernels); }
    int channels() const { return flags & 1 || (kToHsv <= which() && which() <= kHue) ? 3 : 1; }
    Size size() const {
        return flags & 2 ? Size{1 + 5 * width, 1 + height % 3} : Size{1 + width % 70, 1 + height % 70};
    }

    // Few random bit patterns are numbers of the usual size, so half of the calls scale an integer instead.
    float number(int index, float largest) const {
        if (flags & 4) return int8_t(scale >> 8 * index) / 32.0f;
        return std::abs(numbers[index]) <= largest ? numbers[index] : largest;
    }
};

// Holds planes in memory that ends with their last pixel, so that the sanitizer sees any overrun.
struct Picture {
    Pixels memory;
    Planes planes;

    Picture(int channels, Size size, int gap, bool upside_down, Bytes levels) {
        const ptrdiff_t row_stride = size.width + gap, plane = row_stride * size.height;
        memory.resize(plane * channels - gap);
        planes = {memory.data(), channels, size.width, size.height, row_stride, plane};
        if (upside_down) planes = planes.upside_down();
        size_t next = 0;
        for_each_level([&](uint8_t& level) { level = levels[next++ % levels.size]; });
    }

    template <class Visit>
    void for_each_level(Visit visit) const {
        for (int channel = 0; channel < planes.channels; ++channel) {
            for (int y = 0; y < planes.height; ++y) std::for_each_n(planes.row(channel, y), planes.width, visit);
        }
    }
};

Pixels result_of(const Call& call, Bytes levels, bool vectorised, bool gapless) {
    avx2_enabled = has_avx2() && vectorised;
    const auto picture = [&](int channels, Bytes filling) {
        return Picture(channels, call.size(), gapless ? 0 : call.gap % 40, !gapless && call.flags & 8, filling);
    };
    // The two calls start from different targets, so a pixel that is not written shows.
    const uint8_t unwritten = vectorised;
    const Picture in = picture(call.channels(), levels);
    const Picture out = picture(call.which() == kGrey ? 1 : call.channels(), {&unwritten, 1});
    const Planes &source = in.planes, &target = out.planes;
    const float factor = call.number(0, kLargestFactor);
    switch (call.which()) {
        case kBlend:
            blend(source, picture(source.channels, levels.after(1)).planes, factor, target);
            break;
        case kBrightness:
            adjust_brightness(source, factor, target);
            break;
        case kContrast:
            adjust_contrast(source, factor, target);
            break;
        case kSaturation:
            adjust_saturation(source, factor, target);
            break;
        case kGrey:
            to_grey(source, target);
            break;
        case kToHsv:
            rgb_to_hsv(source, target);
            break;
        case kToRgb:
            hsv_to_rgb(source, target);
            break;
        case kHue:
            shift_hue(source, call.shift, target);
            break;
        case kMap: {
            const Picture table(call.flags & 16 ? source.channels : 1, {kLevels, 1}, 0, false, levels.after(1));
            map_levels(source, {table.memory.data(), table.memory.size()}, target);
            break;
        }
        case kCount: {
            const auto counts = histogram(source, call.shift % source.channels);
            const auto* const bytes = reinterpret_cast<const uint8_t*>(counts.data());
            return {bytes, bytes + sizeof counts};
        }
        case kAutoContrast:
            auto_contrast(source, target);
            break;
        case kEqualize:
            equalize(source, target);
            break;
        case kSmooth:
            smooth(source, target);
            break;
        case kWarp: {
            Warp how{{1, 0, 0, 0, 1, 0}, Filter(call.flags / 64 % 3), {1, 2, 3}};
            for (int index = 0; index < 6; ++index) {
                if (call.shift >> index & 1) how.matrix[index] = call.number(index % 2, INFINITY) / (1 + index / 2);
            }
            if (!can_warp(call.size(), how)) return {};
            Buffer<uint8_t> scratch;
            warp(source, how, target, scratch);
            break;
        }
        default: {
            Buffer<uint16_t> scratch;
            gaussian_blur(source, std::abs(call.number(0, kLargestRadius)), std::abs(call.number(1, kLargestRadius)),
                          target, scratch);
        }
    }
    Pixels pixels;
    out.for_each_level([&](uint8_t level) { pixels.push_back(level); });
    return pixels;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    if (size < sizeof(Call) + 2) return 0;
    const auto call = load<Call>(data);
    const Bytes levels = Bytes{data, size}.after(sizeof(Call));
    const bool gapless = call.flags & 32;
    expect(result_of(call, levels, true, gapless) == result_of(call, levels, false, !gapless),
           "neither the instruction set nor the layout changes the result");
    return 0;
}
