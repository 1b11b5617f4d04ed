// Turns a recipe's steps into exact edits for one image. It repeats feedline/image/recipe.py, operation for operation.
#pragma once

#include <variant>
#include <vector>

#include "image/planes.h"

namespace feedline {

// A recipe has only the first two filters.
enum class Filter { kBilinear, kBicubic, kNearest, kBox, kHamming, kLanczos };
enum class PadMode { kConstant, kEdge, kReflect, kSymmetric };

// No side may be longer, in a step or in an image. Up to here Pillow's single-precision sizes are exact.
constexpr int kLongestSide = 1 << 24;

// As a step, a crop is black wherever it lies outside the image. In a plan, it always lies inside.
struct Crop {
    Box box;
};

struct Pad {
    int left, top, right, bottom;
    PadMode mode = PadMode::kConstant;
    std::array<uint8_t, 3> fill{};
};

struct Mirror {
    bool vertical;
};

struct Resize {
    Size size;
    Filter filter;
    bool height_first = false;  // Each pass rounds its result, so their order matters.
};

struct ResizeKeepingAspect {
    int shortest, longest;
    Filter filter;
};

struct ResizeToFit {
    Resize resize;
    double longest;
};

struct RandomResizeToFit {
    ResizeToFit fit;
    bool random_filter;
    double scale_probability;
    std::array<double, 2> scale;
    bool scales_area;
    double ratio_probability;
    std::array<double, 2> ratio;
    uint64_t stream;
};

struct CenterCrop {
    Size size;
    PadMode mode;
    std::array<uint8_t, 3> fill;
};

struct RandomCropOrPad {
    Size size;
    PadMode mode;
    std::array<uint8_t, 3> fill;
    uint64_t stream;
};

struct RandomCrop {
    Size size;
    Pad pad;
    bool pad_if_needed;
    uint64_t stream;
};

struct RandomResizedCrop {
    Resize resize;
    std::array<double, 2> scale, ratio;
    uint64_t stream;
    bool random_filter;
};

struct RandomFlip {
    bool vertical;
    double probability;
    uint64_t stream;
};

// Crop and Mirror are not in recipe.py. They are steps for callers that have made their own draws.
using Step = std::variant<Resize, ResizeKeepingAspect, ResizeToFit, RandomResizeToFit, CenterCrop, RandomCropOrPad,
                          RandomCrop, RandomResizedCrop, RandomFlip, Crop, Mirror>;
using Geometry = std::vector<Step>;
using Edit = std::variant<Crop, Pad, Mirror, Resize>;

// Holds the edits for one image. Edit i takes an image of sizes[i] to one of sizes[i + 1].
struct Plan {
    std::vector<Edit> edits;
    std::vector<Size> sizes;
};

// Returns false where recipe.py raises, and where a side would pass kLongestSide.
bool resolve(const Geometry& geometry, Size size, uint64_t key, Plan& plan);

}  // namespace feedline
