// Draws and applies the augmentations of a recipe. It repeats feedline/image/augment/operations.py, draw for draw.
#pragma once

#include "augment/entries.h"

namespace feedline::augment {

struct Operation;
using Operations = std::vector<Operation>;

struct Grayscale {};

struct Jitter {
    struct Range {
        Effect effect;
        double low, high;
    };

    std::vector<Range> ranges;
    uint64_t stream;
};

struct Policy {
    std::vector<std::vector<Entry>> options;
    int count;
    std::vector<double> weights;  // There is one for each option, or none.
    uint64_t stream;
};

struct RandomChoice {
    std::vector<Operations> options;
    std::vector<double> weights;  // There is one for each option.
    uint64_t stream;
};

struct Operation {
    std::variant<Geometry, Grayscale, Jitter, Policy, RandomChoice> kind;
};

// The image and the result may have one plane for all `channels`. The result is valid until this thread's next call.
// An empty result declines the sample.
std::optional<Planes> augmented(const Planes& image, int channels, const Operations& operations, uint64_t key);

}  // namespace feedline::augment
