// Draws the effect of one entry of a policy. It repeats feedline/image/augment/entries.py, operation for operation.
#pragma once

#include <optional>

#include "augment/effects.h"
#include "draws.h"

namespace feedline::augment {

// Says what an entry does with the amount that it has drawn. kEffect hands it to the entry's effect as it is.
enum class Action {
    kNothing,
    kEffect,
    kEnhance,     // The effect gets one more than the amount.
    kDesaturate,  // The effect gets one less the amount.
    kUpTo,        // The effect gets a further draw, of up to twice the amount.
    kRotate,
    kShearX,
    kShearY,
    kShiftX,
    kShiftY,
    kShiftByWidth,
    kShiftByHeight,
};

// These stand for timm's level functions.
enum class Level {
    kRotate,
    kShear,
    kTranslate,
    kEnhance,
    kEnhanceIncreasing,
    kMinMax,
    kPosterize,
    kPosterizeIncreasing,
    kPosterizeOriginal,
    kSolarize,
    kSolarizeIncreasing,
    kSolarizeAdd,
};

struct TimmEntry {
    Action action;
    Effect effect;
    std::optional<Level> level;
    std::array<double, 2> bounds;
    double probability, magnitude, deviation, ceiling;
    std::vector<Filter> filters;  // This is never empty.
    std::array<uint8_t, 3> fill;

    bool apply(Picture& picture, Draws& draws) const;
};

struct TorchvisionEntry {
    Action action;
    Effect effect;
    double probability;
    int bins;                        // This is zero for an entry that takes no amount.
    std::vector<double> magnitudes;  // There is one for each bin, or none for a shift that grows with the image.
    std::optional<int> bin;
    bool is_signed;
    Filter filter;
    std::array<uint8_t, 3> fill;

    bool apply(Picture& picture, Draws& draws) const;
};

using Entry = std::variant<TimmEntry, TorchvisionEntry>;

}  // namespace feedline::augment
