// What the native harnesses share: an input starts with a few bytes that choose how the rest is read.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "cpu.h"
#include "workspace.h"

namespace feedline::fuzz {

// Larger images reach no other code, and take longer.
constexpr uint64_t kMostPixels = 1 << 18;

// Empty for a declined file.
using Pixels = std::vector<uint8_t>;

inline void expect(bool condition, const char* rule) {
    if (condition) return;
    std::fprintf(stderr, "broken rule: %s\n", rule);
    std::abort();
}

struct Choices {
    static constexpr size_t kBytes = 8;

    uint8_t flags, recipe, width, height;
    uint32_t key;

    Geometry geometry() const {
        const Size size{1 + width % 48, 1 + height % 48};
        const Filter filter = recipe & 4 ? Filter::kBicubic : Filter::kBilinear;
        const Pad pad{2, 0, 5, 1, PadMode(recipe >> 3 & 3), {}};
        const RandomFlip flip{bool(recipe & 32), 0.5, 1};
        switch (recipe & 3) {
            case 0:
                return {};
            case 1:
                return {RandomResizedCrop{{size, filter}, {0.01, 1}, {0.5, 2}, 0, false}, flip};
            case 2:
                return {RandomCrop{size, pad, true, 0}, flip};
            default:
                return {ResizeKeepingAspect{size.width, 64, filter}, CenterCrop{size, pad.mode, {}}};
        }
    }

    Pixels render(Workspace& workspace, Bytes file, seek::Catalogue* catalogue, Bytes entry = {}) const {
        DecodeOptions options{catalogue, kMostPixels};
        options.seek_entry = entry;
        options.exif = flags & 128;
        const std::optional<Planes> image = workspace.from_jpeg(file, geometry(), key, options);
        Pixels pixels;
        for (int channel = 0; image && channel < image->channels; ++channel) {
            for (int y = 0; y < image->height; ++y)
                pixels.insert(pixels.end(), image->row(channel, y), image->row(channel, y) + image->width);
        }
        return pixels;
    }
};
static_assert(sizeof(Choices) == Choices::kBytes);

}  // namespace feedline::fuzz
