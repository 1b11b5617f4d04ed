// Changes an image's pixels once an augmentation's parameters are drawn, as feedline/image/augment/effects.py does.
#pragma once

#include "image/editor.h"
#include "image/warp.h"

namespace feedline::augment {

// The first four take no amount.
enum class Effect {
    kAutoContrast,
    kEqualize,
    kInvert,
    kGrayscale,
    kPosterize,
    kSolarize,
    kSolarizeAdd,
    kBrightness,
    kContrast,
    kSaturation,
    kSharpness,
    kBlur,
    kHue,
};

// Holds one image while it is augmented. Each thread has one, and reuses it from image to image. A method returns false
// if its numbers are out of range, and Python then does the whole sample.
class Picture {
public:
    // `planes` are only read. They may have one plane for all `channels`, and so may the result.
    void start(const Planes& planes, int channels) { planes_ = planes, channels_ = channels; }
    const Planes& planes() const { return planes_; }
    Size size() const { return {planes_.width, planes_.height}; }

    bool change(Effect effect, double amount = 0);
    bool warp(const Warp& how);
    bool rotate(double degrees, Filter filter, std::array<uint8_t, 3> fill);
    bool edit(const Geometry& geometry, uint64_t key);

private:
    // Makes the picture a new, unwritten one, and returns it. The one before stays valid until the next call.
    const Planes& renew(int channels, Size size);

    Planes planes_;
    int channels_ = 0, turn_ = 0;
    std::array<Buffer<uint8_t>, 2> buffers_;
    Buffer<uint8_t> scratch_;
    Buffer<uint16_t> blur_scratch_;
    Editor editor_;
};

// Returns the sine and the cosine. Compilers would merge the two calls into sincos, whose last bit may differ.
std::array<double, 2> sine_and_cosine(double angle);

}  // namespace feedline::augment
