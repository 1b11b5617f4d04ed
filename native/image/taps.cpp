#include "image/taps.h"

#include <cmath>

namespace feedline {
namespace {

constexpr double kPi = 3.14159265358979323846;

// Each filter repeats Pillow's arithmetic operation for operation, since the last bit can change a rounded weight.
double rectangle(double offset) {
    return offset > -0.5 && offset <= 0.5 ? 1.0 : 0.0;
}

double triangle(double offset) {
    return std::max(1.0 - std::abs(offset), 0.0);
}

double cubic(double offset) {
    const double distance = std::abs(offset);
    if (distance < 1.0) return (1.5 * distance - 2.5) * distance * distance + 1.0;
    return distance < 2.0 ? (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5 : 0.0;
}

double sinc(double offset) {
    return offset == 0.0 ? 1.0 : std::sin(offset * kPi) / (offset * kPi);
}

// Pillow has these two constants in single precision.
double hamming(double offset) {
    const double distance = std::abs(offset);
    if (distance == 0.0) return 1.0;
    return distance < 1.0 ? sinc(distance) * (0.54f + 0.46f * std::cos(distance * kPi)) : 0.0;
}

double lanczos(double offset) {
    return offset >= -3.0 && offset < 3.0 ? sinc(offset) * sinc(offset / 3) : 0.0;
}

double radius_of(Filter filter) {
    return filter == Filter::kBox ? 0.5 : filter == Filter::kBicubic ? 2.0 : filter == Filter::kLanczos ? 3.0 : 1.0;
}

// Calls `visit` with the nearest input of each wanted output. Pillow adds up its steps from the first output on, and
// their rounding errors decide the ties. Up to kLongestSide, those errors are too small to lead out of the image.
template <class Visit>
void each_nearest_input(const Axis& axis, Visit visit) {
    const double step = double(axis.from) / axis.to;
    double position = step * 0.5;
    for (int output = 0; output < axis.wanted.end(); ++output, position += step) {
        if (output >= axis.wanted.first) visit(int(position));
    }
}

// Places the filter over the inputs, and stretches it when there are more inputs than outputs.
struct Kernel {
    explicit Kernel(const Axis& axis)
        : length(axis.from),
          scale(double(axis.from) / axis.to),
          stretch(std::max(scale, 1.0)),
          radius(radius_of(axis.filter) * stretch) {}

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
    if (filter == Filter::kNearest) {
        int first = from, last = 0;
        each_nearest_input(*this, [&](int input) { first = std::min(first, input), last = input; });
        return {first, last - first + 1};
    }
    const Kernel kernel(*this);
    const int first = kernel.inputs(wanted.first).first;
    return {first, kernel.inputs(wanted.end() - 1).end() - first};
}

void Taps::compute(const Axis& axis) {
    switch (axis.filter) {
        case Filter::kBilinear:
            return weigh<triangle>(axis);
        case Filter::kBicubic:
            return weigh<cubic>(axis);
        case Filter::kNearest:
            return pick_nearest(axis);
        case Filter::kBox:
            return weigh<rectangle>(axis);
        case Filter::kHamming:
            return weigh<hamming>(axis);
        case Filter::kLanczos:
            return weigh<lanczos>(axis);
    }
}

// A single input with the full weight passes through the weighted sums unchanged.
void Taps::pick_nearest(const Axis& axis) {
    const int origin = axis.support().first;
    inputs_.clear();
    each_nearest_input(axis, [&](int input) { inputs_.push_back({input - origin, 1}); });
    width_ = 2;
    weights_.assign(size_t(outputs()) * width_, 0);
    for (int output = 0; output < outputs(); ++output) weights_[size_t(output) * width_] = 1 << kWeightBits;
}

template <double (&Weight)(double)>
void Taps::weigh(const Axis& axis) {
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
        for (int tap = 0; tap < count; ++tap) total += exact_[tap] = Weight((first + tap - centre + 0.5) * shrink);
        // Rounding can push a box filter's only input over its edge. Pillow then leaves the weights at zero.
        if (total == 0.0) total = 1.0;
        for (int tap = 0; tap < count; ++tap) {
            const double weight = exact_[tap] / total * (1 << kWeightBits);
            weights_[size_t(output) * width_ + tap] = int32_t(weight + std::copysign(0.5, weight));
        }
        inputs_[output].first -= origin;
    }
}

}  // namespace feedline
