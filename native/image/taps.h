// Computes the weights of a resize along one axis, rounded as Pillow rounds them.
#pragma once

#include <vector>

#include "image/geometry.h"

namespace feedline {

constexpr int kWeightBits = 22;

// Describes a resize along one axis, of which only the outputs in `wanted` are computed.
struct Axis {
    int from, to;
    Filter filter;
    Span wanted;

    bool changes() const { return from != to; }
    // Returns the support, which is the range of inputs that the wanted outputs depend on.
    Span support() const;
};

class Taps {
public:
    void compute(const Axis& axis);

    int outputs() const { return inputs_.size(); }
    // Inputs are counted from the start of the support. No output's inputs start before an earlier output's.
    Span inputs(int output) const { return inputs_[output]; }
    // Returns the largest number of inputs that an output has, rounded up to an even number.
    int width() const { return width_; }
    // Returns a weight for each input, and then zeros up to width().
    const int32_t* weights(int output) const { return &weights_[size_t(output) * width_]; }

private:
    template <double (&Weight)(double)>
    void weigh(const Axis& axis);
    void pick_nearest(const Axis& axis);

    std::vector<Span> inputs_;
    std::vector<int32_t> weights_;
    std::vector<double> exact_;
    int width_ = 0;
};

}  // namespace feedline
