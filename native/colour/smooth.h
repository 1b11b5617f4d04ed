// Filters as ImageFilter.SMOOTH does, which is what ImageEnhance.Sharpness blends from. runs.h has the rules for
// sources and targets.
#pragma once

#include "image/planes.h"

namespace feedline::colour {

void smooth(const Planes& source, const Planes& target);

}  // namespace feedline::colour
