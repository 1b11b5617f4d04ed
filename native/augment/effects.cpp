#include "augment/effects.h"

#include <cstdio>
#include <cstdlib>

#include "colour/blend.h"
#include "colour/blur.h"
#include "colour/hsv.h"
#include "colour/levels.h"
#include "colour/runs.h"
#include "colour/smooth.h"
#include "draws.h"
#include "image/pixels.h"

namespace feedline::augment {
namespace {

using namespace colour;

template <class Function>
void map_with(const Planes& source, const Planes& target, Function function) {
    uint8_t table[kLevels];
    for (int level = 0; level < int(kLevels); ++level) table[level] = uint8_t(function(level));
    map_levels(source, {table, kLevels}, target);
}

// Does Python's round(value, 15), which goes through decimal digits too. The value is from -1 to 1.
double to_15_places(double value) {
    char digits[32];
    std::snprintf(digits, sizeof digits, "%.15f", value);
    return std::strtod(digits, nullptr);
}

}  // namespace

std::array<double, 2> sine_and_cosine(double angle) {
    const volatile double again = angle;
    return {std::sin(angle), std::cos(again)};
}

const Planes& Picture::renew(int channels, Size size) {
    return planes_ = Planes::in(buffers_[turn_ ^= 1], channels, size);
}

bool Picture::change(Effect effect, double amount) {
    if (!(std::abs(amount) <= kLargestFactor)) return false;
    if (amount < 0 && (effect == Effect::kBlur || effect == Effect::kSolarizeAdd)) return false;
    const bool needs_colour = effect == Effect::kGrayscale || effect == Effect::kSaturation || effect == Effect::kHue;
    if (needs_colour && planes_.channels == 1) return true;
    const Planes source = planes_, target = renew(effect == Effect::kGrayscale ? 1 : source.channels, size());
    switch (effect) {
        case Effect::kAutoContrast:
            auto_contrast(source, target);
            break;
        case Effect::kEqualize:
            equalize(source, target);
            break;
        case Effect::kInvert:
            map_with(source, target, [](int level) { return ~level; });
            break;
        case Effect::kGrayscale:
            to_grey(source, target);
            break;
        case Effect::kPosterize:
            map_with(source, target, [&](int level) { return level & 0xFF00 >> std::clamp(int(amount), 0, 8); });
            break;
        case Effect::kSolarize:
            map_with(source, target, [&](int level) { return level >= amount ? ~level : level; });
            break;
        case Effect::kSolarizeAdd:
            map_with(source, target, [&](int level) { return level < 128 ? level + int(amount) : level; });
            break;
        case Effect::kBrightness:
            adjust_brightness(source, amount, target);
            break;
        case Effect::kContrast:
            adjust_contrast(source, amount, target);
            break;
        case Effect::kSaturation:
            adjust_saturation(source, amount, target);
            break;
        case Effect::kSharpness: {
            const Planes smoothed = Planes::in(scratch_, source.channels, size());
            smooth(source, smoothed);
            blend(smoothed, source, amount, target);
            break;
        }
        case Effect::kBlur:
            gaussian_blur(source, amount, amount, target, blur_scratch_);
            break;
        case Effect::kHue:
            shift_hue(source, uint8_t(int(amount * 255)), target);
    }
    return true;
}

bool Picture::warp(const Warp& how) {
    if (!can_warp(size(), how)) return false;
    Planes source = planes_;
    const bool is_grey_fill = how.fill[0] == how.fill[1] && how.fill[0] == how.fill[2];
    if (source.channels != channels_ && !is_grey_fill) source.channels = channels_, source.channel_stride = 0;
    feedline::warp(source, how, renew(source.channels, size()), scratch_);
    return true;
}

bool Picture::rotate(double degrees, Filter filter, std::array<uint8_t, 3> fill) {
    if (!std::isfinite(degrees)) return false;
    const double remainder = std::fmod(degrees, 360.0);
    const auto exact = sine_and_cosine(-((remainder < 0 ? remainder + 360.0 : remainder) * (kPi / 180.0)));
    const double sin = to_15_places(exact[0]), cos = to_15_places(exact[1]);
    const double x = planes_.width / 2.0, y = planes_.height / 2.0;
    return warp({{cos, sin, cos * -x + sin * -y + x, -sin, cos, sin * x + cos * -y + y}, filter, fill});
}

bool Picture::edit(const Geometry& geometry, uint64_t key) {
    if (!editor_.plan(geometry, size(), key)) return false;
    BorrowedSource source(planes_, editor_.source_box());
    // The result is copied, since the editor will write over it if more geometry follows.
    const Planes edited = editor_.apply(source, channels_);
    copy_planes(edited, renew(edited.channels, editor_.result_size()));
    return true;
}

}  // namespace feedline::augment
