// Pillow mixes float and double here, which vectorises badly. But its results are those of exact arithmetic, apart from
// the hues that falls_short() lists, so this file works with narrow integers. A test compares all 2**24 inputs each
// way.
#include "colour/hsv.h"

#include "colour/runs.h"

namespace feedline::colour {
namespace {

// Adding this turns 0 / 0 into 0 without a branch, and is too little to change any other divisor.
constexpr float kNotZero = 1e-10f;

// Where the exact hue is a whole number, Pillow's rounding errors may leave it just below, and it then truncates to
// one less. The fractions that it rounds are the same for every colour of that hue, so the hue alone decides.
FEEDLINE_INLINE bool falls_short(uint8_t hue) {
    // Bitwise operators keep the caller's loop free of branches.
    const auto within = [hue](uint8_t first, uint8_t last) -> uint8_t {
        return uint8_t(hue - first) <= uint8_t(last - first);
    };
    const uint8_t phase = hue & 3;
    return within(1, 31) | (within(88, 104) & (phase == 0)) | (within(129, 209) & (phase == 1)) |
           (within(131, 147) & (phase == 3)) | (hue == 176) | (hue == 184);
}

// Each loop keeps to few values and widths, so that its vectors fit the registers.
FEEDLINE_INLINE void run_to_hsv(const uint8_t* red, const uint8_t* green, const uint8_t* blue, int count,
                                uint8_t* __restrict hue, uint8_t* __restrict saturation, uint8_t* __restrict value) {
    // A hue is angle / (6 * chroma) of a full turn.
    int16_t angle[kLongestRun], chroma[kLongestRun], quotient[kLongestRun];
    for (int x = 0; x < count; ++x) {
        const uint8_t r = red[x], g = green[x], b = blue[x];
        const uint8_t most = std::max(r, std::max(g, b)), range = most - std::min(r, std::min(g, b));
        const int16_t near_red = g - b + (g < b ? 6 * range : 0);
        const int16_t near_green = 2 * range + b - r, near_blue = 4 * range + r - g;
        angle[x] = r == most ? near_red : g == most ? near_green : near_blue;
        chroma[x] = range;
        value[x] = most;
    }
    // These products are exact, and a quotient that is not whole is too far from it to be rounded there.
    for (int x = 0; x < count; ++x) {
        const float range = chroma[x], most = int16_t(value[x]);
        quotient[x] = int(float(angle[x]) * 42.5f / (range + kNotZero));
        saturation[x] = int(range * 255.0f / (most + kNotZero));
    }
    for (int x = 0; x < count; ++x) {
        const bool whole = uint16_t(85 * angle[x]) == uint16_t(2 * chroma[x] * quotient[x]);
        hue[x] = quotient[x] - (whole & falls_short(quotient[x]));
    }
}

// Returns product * weight / (255 * 85), rounded. The weight is at most 85.
FEEDLINE_INLINE uint16_t rounded_share(uint16_t product, uint16_t weight) {
    constexpr uint16_t kDivisor = 255 * 85;
    // This is the quotient rounded down, or one less where it is barely above a whole number.
    const uint16_t estimate = uint16_t(uint32_t(product) * uint16_t(weight * 387) >> 16) >> 7;
    const int16_t remainder = product * weight - estimate * kDivisor;
    return estimate + (remainder > kDivisor / 2);
}

FEEDLINE_INLINE void run_to_rgb(const uint8_t* hue, const uint8_t* saturation, const uint8_t* value, int count,
                                uint8_t* __restrict red, uint8_t* __restrict green, uint8_t* __restrict blue) {
    uint8_t sixths[kLongestRun], middles[kLongestRun], leasts[kLongestRun];
    for (int x = 0; x < count; ++x) {
        // Each sixth of the circle has 85 half steps. In odd sixths the middle channel falls, and in even ones it
        // rises.
        const uint16_t half_steps = 2 * hue[x], sixth = half_steps / 85, along = half_steps - 85 * sixth;
        const uint16_t product = value[x] * saturation[x];
        sixths[x] = sixth;
        middles[x] = value[x] - rounded_share(product, sixth & 1 ? along : 85 - along);
        leasts[x] = value[x] - uint16_t(product + 127) / 255;
    }
    for (int x = 0; x < count; ++x) {
        // Hue 255 begins a seventh sixth, which is the first again.
        const uint8_t sixth = sixths[x] == 6 ? 0 : sixths[x], most = value[x], middle = middles[x], least = leasts[x];
        const auto either = [sixth](uint8_t one, uint8_t other) {
            return uint8_t(-((sixth == one) | (sixth == other)));
        };
        red[x] = (most & either(5, 0)) | (middle & either(1, 4)) | (least & either(2, 3));
        green[x] = (most & either(1, 2)) | (middle & either(0, 3)) | (least & either(4, 5));
        blue[x] = (most & either(3, 4)) | (middle & either(2, 5)) | (least & either(0, 1));
    }
}

FEEDLINE_INLINE void shift_run(const Planes& source, Run run, uint8_t shift, const Planes& target) {
    uint8_t hue[kLongestRun], saturation[kLongestRun], value[kLongestRun];
    run_to_hsv(run.in(source, 0), run.in(source, 1), run.in(source, 2), run.count, hue, saturation, value);
    for (int x = 0; x < run.count; ++x) hue[x] += shift;
    run_to_rgb(hue, saturation, value, run.count, run.in(target, 0), run.in(target, 1), run.in(target, 2));
}

template <auto Convert>
void convert_runs(const Planes& source, const Planes& target) {
    for_each_run({source, target}, [&](Run run) {
        dispatch<Convert>(run.in(source, 0), run.in(source, 1), run.in(source, 2), run.count, run.in(target, 0),
                          run.in(target, 1), run.in(target, 2));
    });
}

}  // namespace

void rgb_to_hsv(const Planes& source, const Planes& target) {
    convert_runs<run_to_hsv>(source, target);
}

void hsv_to_rgb(const Planes& source, const Planes& target) {
    convert_runs<run_to_rgb>(source, target);
}

void shift_hue(const Planes& source, uint8_t shift, const Planes& target) {
    for_each_run({source, target}, [&](Run run) { dispatch<shift_run>(source, run, shift, target); });
}

}  // namespace feedline::colour
