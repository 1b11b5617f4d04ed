// Offers explicit edits of JPEGs and pixels to Python, and the ways out of planes. _native.pyi describes them.
#pragma once

#include <nanobind/nanobind.h>

namespace feedline {

void bind_edits(nanobind::module_& module);

}  // namespace feedline
