// What the native harnesses share: an input starts with a few bytes that choose how the rest is read.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <random>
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

// The result is contiguous planes, in memory that ends with the last pixel.
inline Pixels pixels_of(const std::optional<Planes>& image) {
    if (!image) return {};
    Pixels pixels(size_t(image->channels) * image->height * image->width);
    uint8_t* next = pixels.data();
    for (int channel = 0; channel < image->channels; ++channel) {
        for (int y = 0; y < image->height; ++y) next = std::copy_n(image->row(channel, y), image->width, next);
    }
    return pixels;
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

    // Returns up to four explicit edits for an image of `size`. A crop may lie partly or wholly outside the image.
    Geometry edits(Size size) const {
        std::mt19937 chance(key);
        const auto below = [&](int count) { return int(chance() % count); };
        Geometry steps;
        for (int index = 0; index <= recipe >> 6; ++index) {
            const Size next{1 + below(1 + width), 1 + below(1 + height)};
            const int kind = below(5);
            if (kind == 0) {
                steps.push_back(Mirror{below(2) == 0});
            } else if (kind == 1) {
                const int left = below(size.width + 16) - 8, top = below(size.height + 16) - 8;
                steps.push_back(Crop{{{left, next.width}, {top, next.height}}});
                size = next;
            } else {
                size = {kind == 2 ? size.width : next.width, next.height};
                steps.push_back(Resize{size, Filter(below(int(Filter::kLanczos) + 1)), below(2) == 0});
            }
        }
        return steps;
    }

    Pixels render(Workspace& workspace, Bytes file, seek::Catalogue* catalogue, Bytes entry = {}) const {
        DecodeOptions options{catalogue, kMostPixels};
        options.seek_entry = entry;
        options.exif = flags & 128;
        return pixels_of(workspace.from_jpeg(file, geometry(), key, options));
    }
};
static_assert(sizeof(Choices) == Choices::kBytes);

}  // namespace feedline::fuzz
