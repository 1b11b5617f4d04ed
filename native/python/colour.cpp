#include "python/colour.h"

#include <nanobind/stl/array.h>

#include <cmath>

#include "colour/blend.h"
#include "colour/blur.h"
#include "colour/hsv.h"
#include "colour/levels.h"
#include "colour/smooth.h"
#include "image/warp.h"
#include "python/arguments.h"
#include "python/gil.h"
#include "python/recycled.h"

namespace nb = nanobind;

namespace feedline::colour {
namespace {

using Array = PlanesArray;

Planes view_of_three(const Array& array) {
    if (array.shape(0) != 3) refuse("RGB and HSV images must have 3 channels, not {}", array.shape(0));
    return view(array);
}

float checked_factor(double factor) {
    if (!(std::abs(factor) <= kLargestFactor)) refuse("a factor must be from -1e6 to 1e6, not {}", factor);
    return float(factor);
}

float checked_radius(double radius) {
    if (!(0 <= radius && radius <= kLargestRadius)) refuse("a radius must be from 0 to 1e6, not {}", radius);
    return float(radius);
}

// Returns a new array of the source's size, which `kernel` fills without the GIL.
template <class Kernel>
nb::object filled(const Planes& source, int channels, Kernel kernel) {
    const RecycledPlanes result(channels, {source.width, source.height});
    without_gil([&] {
        kernel(result.planes());
        return true;
    });
    return result.array();
}

nb::object blended(const Array& first_array, const Array& second_array, double wanted) {
    const Planes first = view(first_array), second = view(second_array);
    if (first.channels != second.channels || first.height != second.height || first.width != second.width) {
        refuse("the shapes must be equal, not ({}, {}, {}) and ({}, {}, {})", first.channels, first.height, first.width,
               second.channels, second.height, second.width);
    }
    const float factor = checked_factor(wanted);
    return filled(first, first.channels, [&](const Planes& target) { blend(first, second, factor, target); });
}

template <auto Adjust>
nb::object adjusted(const Array& array, double wanted) {
    const Planes source = view(array);
    const float factor = checked_factor(wanted);
    return filled(source, source.channels, [&](const Planes& target) { Adjust(source, factor, target); });
}

template <auto Kernel>
nb::object filtered(const Array& array) {
    const Planes source = view(array);
    return filled(source, source.channels, [&](const Planes& target) { Kernel(source, target); });
}

nb::object greyed(const Array& array) {
    const Planes source = view(array);
    return filled(source, 1, [&](const Planes& target) { to_grey(source, target); });
}

template <auto Convert>
nb::object converted(const Array& array) {
    const Planes source = view_of_three(array);
    return filled(source, 3, [&](const Planes& target) { Convert(source, target); });
}

nb::object hue_shifted(const Array& array, int64_t shift) {
    const Planes source = view_of_three(array);
    return filled(source, 3, [&](const Planes& target) { shift_hue(source, uint8_t(shift), target); });
}

nb::object mapped(const Array& array, const nb::bytes& bytes) {
    const Planes source = view(array);
    const Bytes table{reinterpret_cast<const uint8_t*>(bytes.c_str()), bytes.size()};
    if (table.size != kLevels && table.size != kLevels * source.channels)
        refuse("a table must have 256 bytes, or 256 for each channel, not {}", table.size);
    return filled(source, source.channels, [&](const Planes& target) { map_levels(source, table, target); });
}

nb::list counted(const Array& array) {
    const Planes source = view(array);
    const auto histograms = without_gil([&] {
        std::array<std::array<uint64_t, kLevels>, 3> each{};
        for (int channel = 0; channel < source.channels; ++channel) each[channel] = histogram(source, channel);
        return each;
    });
    nb::list counts;
    for (int channel = 0; channel < source.channels; ++channel) {
        for (const uint64_t count : histograms[channel]) counts.append(count);
    }
    return counts;
}

nb::object blurred(const Array& array, double x_wanted, double y_wanted) {
    const Planes source = view(array);
    const float x_radius = checked_radius(x_wanted), y_radius = checked_radius(y_wanted);
    return filled(source, source.channels, [&](const Planes& target) {
        thread_local Buffer<uint16_t> scratch;
        gaussian_blur(source, x_radius, y_radius, target, scratch);
    });
}

nb::object warped(const Array& array, std::array<double, 6> matrix, int64_t resample, std::array<uint8_t, 3> fill) {
    const Planes source = view(array);
    const Warp how{matrix, warp_filter(resample), fill};
    if (!can_warp({source.width, source.height}, how)) return nb::none();
    return filled(source, source.channels, [&](const Planes& target) {
        thread_local Buffer<uint8_t> scratch;
        warp(source, how, target, scratch);
    });
}

}  // namespace
}  // namespace feedline::colour

void feedline::bind_colour(nb::module_& module) {
    using namespace colour;
    // Converting another dtype would change the pixels in silence.
    const auto planes = nb::arg().noconvert();
    const auto other = nb::arg();
    module.def("blend", &blended, planes, planes, other);
    module.def("adjust_brightness", &adjusted<adjust_brightness>, planes, other);
    module.def("adjust_contrast", &adjusted<adjust_contrast>, planes, other);
    module.def("adjust_saturation", &adjusted<adjust_saturation>, planes, other);
    module.def("to_grey", &greyed, planes);
    module.def("rgb_to_hsv", &converted<rgb_to_hsv>, planes);
    module.def("hsv_to_rgb", &converted<hsv_to_rgb>, planes);
    module.def("shift_hue", &hue_shifted, planes, other);
    module.def("map_levels", &mapped, planes, other);
    module.def("histogram", &counted, planes);
    module.def("equalize", &filtered<equalize>, planes);
    module.def("smooth", &filtered<smooth>, planes);
    module.def("warp", &warped, planes, other, other, other);
    module.def("gaussian_blur", &blurred, planes, other, other);
}
