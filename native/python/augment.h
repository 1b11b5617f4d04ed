// Reads the dataclasses of feedline/image/augment, and binds Mixup's kernels.
#pragma once

#include <nanobind/nanobind.h>

#include "augment/erasing.h"
#include "augment/operations.h"

namespace feedline::augment {

// Both raise ValueError for a setting that the native code cannot hold. The eraser may be None.
Operations read_operations(nanobind::handle operations);
Eraser read_eraser(nanobind::handle eraser, size_t item_size);

void bind_mixing(nanobind::module_& module);

}  // namespace feedline::augment
