#include "image/taps.h"

#include <cmath>

namespace feedline {
namespace {

double triangle(double distance) {
    return std::max(1.0 - distance, 0.0);
}

double cubic(double distance) {
    if (distance < 1.0) return (1.5 * distance - 2.5) * distance * distance + 1.0;
    return distance < 2.0 ? (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5 : 0.0;
}

// Places the filter over the inputs, and stretches it when there are more inputs than outputs.
struct Kernel {
    explicit Kernel(const Axis& axis)
        : length(axis.from),
          scale(double(axis.from) / axis.to),
          stretch(std::max(scale, 1.0)),
          radius(axis.filter == Filter::kBicubic ? 2.0 * stretch : stretch) {}

    double centre(int output) const { return (output + 0.5) * scale; }

    Span inputs(int output) const {
        const int first = std::max(int(centre(output) - radius + 0.5), 0);
        return {first, std::min(int(centre(output) + radius + 0.5), length) - first};
    }

    const int length;
    const double scale, stretch, radius;
};

}  // namespace

Span Axis::support() const {
    if (!changes()) return wanted;
    const Kernel kernel(*this);
    const int first = kernel.inputs(wanted.first).first;
    return {first, kernel.inputs(wanted.end() - 1).end() - first};
}

void Taps::compute(const Axis& axis) {
    const Kernel kernel(axis);
    inputs_.resize(axis.wanted.count);
    int most = 0;
    for (int output = 0; output < outputs(); ++output) {
        inputs_[output] = kernel.inputs(axis.wanted.first + output);
        most = std::max(most, inputs_[output].count);
    }
    width_ = round_up(most, 2);
    weights_.assign(size_t(outputs()) * width_, 0);
    exact_.resize(most);
    const int origin = inputs_[0].first;
    const double shrink = 1.0 / kernel.stretch;
    for (int output = 0; output < outputs(); ++output) {
        const auto [first, count] = inputs_[output];
        const double centre = kernel.centre(axis.wanted.first + output);
        double total = 0.0;
        for (int tap = 0; tap < count; ++tap) {
            const double distance = std::abs((first + tap - centre + 0.5) * shrink);
            total += exact_[tap] = axis.filter == Filter::kBicubic ? cubic(distance) : triangle(distance);
        }
        for (int tap = 0; tap < count; ++tap) {
            const double weight = exact_[tap] / total * (1 << kWeightBits);
            weights_[size_t(output) * width_ + tap] = int32_t(weight + std::copysign(0.5, weight));
        }
        inputs_[output].first -= origin;
    }
}

}  // namespace feedline
