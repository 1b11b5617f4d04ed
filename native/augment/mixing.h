// Does Mixup and CutMix. It repeats feedline/image/mixup.py, draw for draw and rounding for rounding.
#pragma once

#include <array>
#include <optional>

#include "augment/floats.h"

namespace feedline::augment {

// Says how one sample is mixed with its partner. Python holds these as the rows of an array.
struct Blend {
    double share = 1;  // This is the weight of the sample's own label, and also of its own pixels if there is no box.
    double top = -1, bottom = -1, left = -1, right = -1;  // CutMix takes this box from the partner.

    bool has_box() const { return top >= 0; }
};

struct Mixer {
    double mixup_alpha, cutmix_alpha;
    std::optional<std::array<double, 2>> sides;  // These are from 0 to 1, the smaller first.
    double probability, switch_probability;
    bool corrects;

    Blend draw(uint64_t key, int64_t height, int64_t width) const;
};

// Views a contiguous batch of shape (count, planes, height, width, depth), which suits either order of the channels.
struct MixedBatch {
    void* data;
    Dtype dtype;
    size_t count, planes, height, width, depth;
};

// Mixes in place, with a blend for each sample whose box lies inside the image. Partners are half a batch apart, and an
// odd last sample takes from the first.
void mix(const MixedBatch& batch, const Blend* blends);

}  // namespace feedline::augment
