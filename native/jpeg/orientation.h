// Reads a JPEG's EXIF orientation, wherever every version of Pillow is sure to read the same.
#pragma once

#include <optional>

#include "jpeg/markers.h"

namespace feedline::jpeg {

// Returns a number from 1 to 8, or nothing if the metadata is unusual.
std::optional<int> orientation_of(const Metadata& metadata);

}  // namespace feedline::jpeg
