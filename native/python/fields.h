// Reads the fields of the dataclasses that describe a recipe. A value that does not suit raises ValueError.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <stdexcept>

namespace feedline {

template <class T>
T field(nanobind::handle step, const char* name) {
    T value;
    if (!nanobind::try_cast(step.attr(name), value))
        throw std::invalid_argument(std::string("a step has an unusable ") + name);
    return value;
}

inline std::string class_name(nanobind::handle step) {
    return field<std::string>(step.type(), "__name__");
}

// `words` are in the order of the enumeration.
template <class Enum>
Enum choice(nanobind::handle step, const char* name, std::initializer_list<std::string_view> words) {
    const auto found = std::find(words.begin(), words.end(), field<std::string>(step, name));
    if (found == words.end()) throw std::invalid_argument(std::string("a step has an unknown ") + name);
    return Enum(found - words.begin());
}

}  // namespace feedline
