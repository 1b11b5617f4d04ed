// Recognises a table of floats that ToTensor and Normalize made. AVX2 computes those faster than it looks them up.
#pragma once

#include <optional>

#include "buffer.h"

namespace feedline {

struct Normalisation {
    float high, low;  // These add up to 1/255. In two parts, the product can round as a division by 255 does.
    float mean, deviation;

    // Vector code must take the same steps.
    float operator()(float pixel) const { return (pixel * high + pixel * low - mean) / deviation; }

    bool gives(const uint8_t* table) const {
        for (int pixel = 0; pixel < 256; ++pixel) {
            const float value = (*this)(pixel);
            if (load<uint32_t>(&value) != load<uint32_t>(table + 4 * pixel)) return false;
        }
        return true;
    }

    // Returns one that gives all 256 floats of `table` bit for bit, if it finds one.
    static std::optional<Normalisation> of(const uint8_t* table) {
        const double black = load<float>(table), white = load<float>(table + 4 * 255);
        if (!(white - black > 1e-6 && white - black < 1e6)) return {};
        const float mean = -black / (white - black) + 0.0, deviation = 1 / (white - black);
        // The table's ends are rounded, so the true values are among the neighbours of these.
        const auto neighbour = [](float value, int steps) {
            const uint32_t bits = load<uint32_t>(&value) + steps;
            return load<float>(&bits);
        };
        constexpr int kSteps[] = {0, 1, -1, 2, -2, 3, -3};
        // torchvision's first transforms divide by 255, and its v2 multiplies by the reciprocal.
        constexpr float kHigh = 0x1.01p-8f, kScales[2][2] = {{kHigh, float(1. / 255 - kHigh)}, {float(1. / 255), 0}};
        for (const int across : kSteps) {
            for (const int down : kSteps) {
                for (const auto& [high, low] : kScales) {
                    const Normalisation guess{high, low, neighbour(mean, across), neighbour(deviation, down)};
                    if (guess.gives(table)) return guess;
                }
            }
        }
        return {};
    }
};

}  // namespace feedline
