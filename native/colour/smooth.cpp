#include "colour/smooth.h"

#include "cpu.h"

namespace feedline::colour {
namespace {

// Pillow works in float32. But a sum of thirteenths is never near a half, so whole numbers round in the same way.
FEEDLINE_INLINE void smooth_row(const uint8_t* above, const uint8_t* row, const uint8_t* below, int width,
                                uint8_t* __restrict out) {
    for (int x = 1; x < width - 1; ++x) {
        const uint16_t sum = above[x - 1] + above[x] + above[x + 1] + row[x - 1] + 5 * row[x] + row[x + 1] +
                             below[x - 1] + below[x] + below[x + 1] + 6;
        out[x] = sum / 13;
    }
}

}  // namespace

void smooth(const Planes& source, const Planes& target) {
    for (int channel = 0; channel < source.channels; ++channel) {
        for (int y = 0; y < source.height; ++y) {
            const uint8_t* const row = source.row(channel, y);
            // The outermost pixels stay as they are.
            std::memcpy(target.row(channel, y), row, source.width);
            if (y == 0 || y == source.height - 1) continue;
            dispatch<smooth_row>(row - source.row_stride, row, row + source.row_stride, source.width,
                                 target.row(channel, y));
        }
    }
}

}  // namespace feedline::colour
