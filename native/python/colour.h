// Offers the colour kernels to Python. _native.pyi describes them.
#pragma once

#include <nanobind/nanobind.h>

namespace feedline {

void bind_colour(nanobind::module_& module);

}  // namespace feedline
