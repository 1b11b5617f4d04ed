#include "augment/entries.h"

namespace feedline::augment {
namespace {

constexpr double kFullMagnitude = 10.0;

double draw_magnitude(const TimmEntry& entry, Draws& draws) {
    double magnitude = entry.magnitude;
    if (entry.deviation == INFINITY) {
        magnitude = draws.uniform(0, magnitude);
    } else if (entry.deviation > 0) {
        magnitude += entry.deviation * draws.normal();
    }
    return std::max(0.0, std::min(magnitude, entry.ceiling));
}

double draw_amount(const TimmEntry& entry, Draws& draws) {
    const double share = draw_magnitude(entry, draws) / kFullMagnitude;
    const auto [least, most] = entry.bounds;
    switch (*entry.level) {
        case Level::kRotate:
            return draws.either_sign(share * 30.0);
        case Level::kShear:
            return draws.either_sign(share * 0.3);
        case Level::kTranslate:
            return draws.either_sign(share * most);
        case Level::kEnhance:
            return share * 1.8 + 0.1;
        case Level::kEnhanceIncreasing:
            return std::max(0.1, 1.0 + draws.either_sign(share * 0.9));
        case Level::kMinMax:
            return std::max(least, std::min(most, least + (most - least) * share));
        case Level::kPosterize:
            return std::trunc(share * 4);
        case Level::kPosterizeIncreasing:
            return 4 - std::trunc(share * 4);
        case Level::kPosterizeOriginal:
            return std::trunc(share * 4) + 4;
        case Level::kSolarize:
            return std::min(256.0, std::trunc(share * 256));
        case Level::kSolarizeIncreasing:
            return 256 - std::min(256.0, std::trunc(share * 256));
        default:
            return std::min(128.0, std::trunc(share * 110));
    }
}

bool move(Picture& picture, Action action, double amount, Filter filter, std::array<uint8_t, 3> fill) {
    if (action == Action::kRotate) return picture.rotate(amount, filter, fill);
    Warp how{{1, 0, 0, 0, 1, 0}, filter, fill};
    if (action == Action::kShearX) how.matrix[1] = amount;
    if (action == Action::kShearY) how.matrix[3] = amount;
    if (action == Action::kShiftX) how.matrix[2] = amount;
    if (action == Action::kShiftY) how.matrix[5] = amount;
    if (action == Action::kShiftByWidth) how.matrix[2] = amount * picture.size().width;
    if (action == Action::kShiftByHeight) how.matrix[5] = amount * picture.size().height;
    return picture.warp(how);
}

// Returns an item of torch.linspace(0, 150 / 331 * side, bins), which works in float32 and from both ends.
double shift_in_bin(int side, int bins, int bin) {
    const float end = float(150.0 / 331.0 * side);
    const double step = end / float(bins - 1);
    return float(bin < bins / 2 ? step * bin : end - step * (bins - 1 - bin));
}

// torchvision goes through degrees and back, which can change the last bit.
double shear_angle(double magnitude) {
    return std::atan(magnitude) * (180.0 / kPi) * (kPi / 180.0);
}

}  // namespace

bool TimmEntry::apply(Picture& picture, Draws& draws) const {
    if (draws.uniform() >= probability) return true;
    if (!level) return picture.change(effect);
    const double amount = draw_amount(*this, draws);
    if (action == Action::kEffect) return picture.change(effect, amount);
    if (action == Action::kDesaturate) return picture.change(effect, std::min(1.0, std::max(0.0, 1.0 - amount)));
    if (action == Action::kUpTo) return picture.change(effect, draws.uniform(0.1, 2.0 * amount));
    return move(picture, action, amount, filters[draws.below(filters.size())], fill);
}

bool TorchvisionEntry::apply(Picture& picture, Draws& draws) const {
    if (draws.uniform() >= probability || action == Action::kNothing) return true;
    if (bins == 0) return picture.change(effect);
    const int number = bin ? *bin : draws.below(bins);
    const int side = action == Action::kShiftX ? picture.size().width : picture.size().height;
    double amount = magnitudes.empty() ? shift_in_bin(side, bins, number) : magnitudes[number];
    if (is_signed) amount = draws.either_sign(amount);
    if (action == Action::kEffect) return picture.change(effect, amount);
    if (action == Action::kEnhance) return picture.change(effect, 1.0 + amount);
    if (action == Action::kShiftX || action == Action::kShiftY) amount = -std::trunc(amount);
    if (action == Action::kShearX) amount = std::tan(shear_angle(amount));
    if (action == Action::kShearY) {
        const auto [sin, cos] = sine_and_cosine(shear_angle(amount));
        amount = sin / cos;
    }
    return move(picture, action, amount, filter, fill);
}

}  // namespace feedline::augment
