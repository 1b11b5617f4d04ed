#include "python/recipe.h"

#include "python/fields.h"

namespace nb = nanobind;

namespace feedline {
namespace {

int checked_length(int value) {
    if (value < 0 || value > kLongestSide) throw std::invalid_argument("a step has a length that is out of range");
    return value;
}

int length(nb::handle step, const char* name) {
    return checked_length(field<int>(step, name));
}

Size size(nb::handle step) {
    return {length(step, "width"), length(step, "height")};
}

Filter filter(nb::handle step) {
    return choice<Filter>(step, "filter", {"bilinear", "bicubic"});
}

bool has_random_filter(nb::handle step) {
    return field<std::string>(step, "filter") == "random";
}

// Reads the resize of a step that may draw its filter at random.
Resize random_resize(nb::handle step) {
    return {size(step), has_random_filter(step) ? Filter::kBilinear : filter(step)};
}

PadMode mode(nb::handle step) {
    return choice<PadMode>(step, "mode", {"constant", "edge", "reflect", "symmetric"});
}

std::array<uint8_t, 3> fill(nb::handle step) {
    return field<std::array<uint8_t, 3>>(step, "fill");
}

Pad pad(nb::handle step) {
    const auto sides = field<std::array<int, 4>>(step, "padding");
    return {checked_length(sides[0]),
            checked_length(sides[1]),
            checked_length(sides[2]),
            checked_length(sides[3]),
            mode(step),
            fill(step)};
}

Step read_step(nb::handle step) {
    using Range = std::array<double, 2>;
    const std::string kind = class_name(step);
    if (kind == "Resize") return Resize{size(step), filter(step)};
    if (kind == "ResizeKeepingAspect")
        return ResizeKeepingAspect{length(step, "short"), length(step, "longest"), filter(step)};
    if (kind == "CenterCrop") return CenterCrop{size(step), mode(step), fill(step)};
    if (kind == "RandomCropOrPad")
        return RandomCropOrPad{size(step), mode(step), fill(step), field<uint64_t>(step, "stream")};
    if (kind == "ResizeToFit") return ResizeToFit{{size(step), filter(step)}, field<double>(step, "longest")};
    if (kind == "RandomResizeToFit") {
        return RandomResizeToFit{{random_resize(step), field<double>(step, "longest")},
                                 has_random_filter(step),
                                 field<double>(step, "scale_probability"),
                                 field<Range>(step, "scale"),
                                 field<bool>(step, "scales_area"),
                                 field<double>(step, "ratio_probability"),
                                 field<Range>(step, "ratio"),
                                 field<uint64_t>(step, "stream")};
    }
    if (kind == "RandomCrop") {
        return RandomCrop{size(step), pad(step), field<bool>(step, "pad_if_needed"), field<uint64_t>(step, "stream")};
    }
    if (kind == "RandomResizedCrop") {
        return RandomResizedCrop{random_resize(step), field<Range>(step, "scale"), field<Range>(step, "ratio"),
                                 field<uint64_t>(step, "stream"), has_random_filter(step)};
    }
    if (kind == "RandomFlip") {
        return RandomFlip{field<bool>(step, "vertical"), field<double>(step, "probability"),
                          field<uint64_t>(step, "stream")};
    }
    throw nb::type_error((kind + " is not a step of a recipe").c_str());
}

}  // namespace

Geometry read_geometry(nb::handle steps) {
    Geometry geometry;
    for (nb::handle step : steps) geometry.push_back(read_step(step));
    return geometry;
}

}  // namespace feedline
