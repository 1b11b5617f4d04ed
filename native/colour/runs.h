// Cuts planes into runs of adjacent pixels, for the kernels that treat every pixel alike.
//
// Every kernel in this folder equals Pillow bit for bit, and touches no byte outside the rows that it is given, so its
// planes need no slack. A target has the size of its source, and must not overlap it.
#pragma once

#include "cpu.h"
#include "image/planes.h"

namespace feedline::colour {

// A few arrays of this many bytes fit on the stack, and stay in the first-level cache.
constexpr int kLongestRun = 1024;

struct Run {
    int y;
    ptrdiff_t x;
    int count;

    uint8_t* in(const Planes& planes, int channel) const { return planes.row(channel, y) + x; }
};

// All the planes must have one size. Where none has gaps between its rows, a run continues into the next row.
template <class Visit>
void for_each_run(std::initializer_list<Planes> all, Visit visit) {
    const int width = all.begin()->width, height = all.begin()->height;
    const bool gapless =
        std::all_of(all.begin(), all.end(), [&](const Planes& one) { return one.row_stride == width; });
    const ptrdiff_t length = gapless ? ptrdiff_t(width) * height : width;
    for (int y = 0; y < (gapless ? 1 : height); ++y) {
        for (ptrdiff_t x = 0; x < length; x += kLongestRun)
            visit(Run{y, x, int(std::min<ptrdiff_t>(kLongestRun, length - x))});
    }
}

inline void copy_planes(const Planes& source, const Planes& target) {
    for_each_run({source, target}, [&](Run run) {
        for (int channel = 0; channel < source.channels; ++channel)
            std::memcpy(run.in(target, channel), run.in(source, channel), run.count);
    });
}

}  // namespace feedline::colour
