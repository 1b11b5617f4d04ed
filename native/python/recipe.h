// Reads the steps that feedline/image/recipe.py defines.
#pragma once

#include <nanobind/nanobind.h>

#include "image/geometry.h"

namespace feedline {

// Raises ValueError for a number that the native code cannot follow.
Geometry read_geometry(nanobind::handle steps);

}  // namespace feedline
