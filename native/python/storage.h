// Offers the merging of packs and the reading of files ahead of time to Python. _native.pyi describes them.
#pragma once

#include <nanobind/nanobind.h>

namespace feedline {

void bind_storage(nanobind::module_& module);

}  // namespace feedline
