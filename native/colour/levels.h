// Maps and counts the 256 levels of each channel. runs.h has the rules for sources and targets.
#pragma once

#include "image/planes.h"

namespace feedline::colour {

constexpr size_t kLevels = 256;

// The table has kLevels bytes for each channel in turn, or kLevels that serve them all.
void map_levels(const Planes& source, Bytes table, const Planes& target);

std::array<uint64_t, kLevels> histogram(const Planes& source, int channel);

// These do what ImageOps.autocontrast and ImageOps.equalize do by default.
void auto_contrast(const Planes& source, const Planes& target);
void equalize(const Planes& source, const Planes& target);

}  // namespace feedline::colour
