#include "image/pad.h"

namespace feedline {
namespace {

constexpr int kFill = -1;

struct PaddedAxis {
    int before, length;
    PadMode mode;

    // Returns the input that an output shows, or kFill.
    int input(int output) const {
        const int position = output - before;
        if (0 <= position && position < length) return position;
        if (mode == PadMode::kConstant) return kFill;
        if (mode == PadMode::kEdge || length == 1) return std::clamp(position, 0, length - 1);
        const int repeats_edge = mode == PadMode::kSymmetric, period = 2 * (length - 1 + repeats_edge);
        const int phase = (position % period + period) % period;
        return phase < length ? phase : period - phase - repeats_edge;
    }

    Span support(Span wanted) const {
        int first = std::clamp(wanted.first - before, 0, length - 1),
            last = std::clamp(wanted.end() - 1 - before, 0, length - 1);
        if (mode == PadMode::kReflect || mode == PadMode::kSymmetric) {
            for (int output = wanted.first; output < wanted.end(); ++output) {
                first = std::min(first, input(output));
                last = std::max(last, input(output));
            }
        }
        return {first, last - first + 1};
    }
};

}  // namespace

Box pad_support(const Pad& pad, Size size, Box wanted) {
    return {PaddedAxis{pad.left, size.width, pad.mode}.support(wanted.x),
            PaddedAxis{pad.top, size.height, pad.mode}.support(wanted.y)};
}

Planes padded(const Planes& source, const Pad& pad, Size size, Box wanted, int channels, Buffer<uint8_t>& buffer) {
    const PaddedAxis across{pad.left, size.width, pad.mode}, down{pad.top, size.height, pad.mode};
    const Box support = pad_support(pad, size, wanted);
    const Planes target = Planes::in(buffer, channels, wanted.size());
    // The columns between these two show the image itself.
    const int inside = std::clamp(pad.left - wanted.x.first, 0, target.width);
    const int outside = std::clamp(pad.left + size.width - wanted.x.first, 0, target.width);
    const bool constant = pad.mode == PadMode::kConstant;
    for (int channel = 0; channel < channels; ++channel) {
        if (constant) std::memset(target.row(channel, 0), pad.fill[channel], target.row_stride * target.height);
        for (int y = 0; y < target.height; ++y) {
            const int shown = down.input(wanted.y.first + y);
            if (shown == kFill) continue;
            const uint8_t* const from = source.row(channel, shown - support.y.first);
            uint8_t* const to = target.row(channel, y);
            const auto input = [&](int x) { return from + (across.input(wanted.x.first + x) - support.x.first); };
            if (inside < outside) std::memcpy(to + inside, input(inside), outside - inside);
            if (constant) continue;
            for (int x = 0; x < inside; ++x) to[x] = *input(x);
            for (int x = outside; x < target.width; ++x) to[x] = *input(x);
        }
    }
    return target;
}

}  // namespace feedline
