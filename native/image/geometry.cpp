#include "image/geometry.h"

#include <cmath>

#include "draws.h"

namespace feedline {
namespace {

constexpr int kCropAttempts = 10;

Filter any_filter(Draws& draws) {
    return Filter(draws.below(2));
}

class Resolver {
public:
    Resolver(uint64_t key, Plan& plan) : key_(key), plan_(plan) {}

    bool operator()(const Resize& step) { return add(step, step.size.width, step.size.height); }

    bool operator()(const ResizeKeepingAspect& step) {
        const auto [width, height] = size();
        int64_t shorter = std::min(width, height), longer = std::max(width, height);
        if (step.shortest != 0) {
            longer = step.shortest * longer / shorter;
            shorter = step.shortest;
        }
        if (step.shortest == 0 || (0 < step.longest && step.longest < longer)) {
            shorter = step.longest * shorter / longer;
            longer = step.longest;
        }
        if (longer > kLongestSide) return false;
        const Size upright{int(shorter), int(longer)}, lying{int(longer), int(shorter)};
        return (*this)(Resize{width <= height ? upright : lying, step.filter});
    }

    bool operator()(const ResizeToFit& step) { return fit(step, 1, 1, step.resize.filter); }

    bool operator()(const RandomResizeToFit& step) {
        Draws draws(key_, step.stream);
        double scale = 1, stretch = 1;
        if (draws.uniform() < step.scale_probability) {
            scale = draws.uniform(step.scale[0], step.scale[1]);
            if (step.scales_area) scale = 1 / std::sqrt(scale);
        }
        if (draws.uniform() < step.ratio_probability)
            stretch = std::sqrt(std::exp(draws.uniform(std::log(step.ratio[0]), std::log(step.ratio[1]))));
        return fit(step.fit, scale * stretch, scale / stretch,
                   step.random_filter ? any_filter(draws) : step.fit.resize.filter);
    }

    bool operator()(const RandomCropOrPad& step) {
        Draws draws(key_, step.stream);
        const int across = size().width - step.size.width, down = size().height - step.size.height;
        const int top = draws.below(std::abs(down) + 1), left = draws.below(std::abs(across) + 1);
        return pad({across < 0 ? left : 0, down < 0 ? top : 0, across < 0 ? -across - left : 0,
                    down < 0 ? -down - top : 0, step.mode, step.fill}) &&
               crop(across < 0 ? 0 : left, down < 0 ? 0 : top, step.size);
    }

    bool operator()(const CenterCrop& step) {
        const int across = std::max(step.size.width - size().width, 0),
                  down = std::max(step.size.height - size().height, 0);
        if (!pad({across / 2, down / 2, (across + 1) / 2, (down + 1) / 2, step.mode, step.fill})) return false;
        const int left = int(std::nearbyint((size().width - step.size.width) / 2.0));
        const int top = int(std::nearbyint((size().height - step.size.height) / 2.0));
        return crop(left, top, step.size);
    }

    bool operator()(const RandomCrop& step) {
        Pad sides = step.pad;
        if (step.pad_if_needed) {
            const int across = std::max(step.size.width - (size().width + sides.left + sides.right), 0);
            const int down = std::max(step.size.height - (size().height + sides.top + sides.bottom), 0);
            sides = {sides.left + across, sides.top + down, sides.right + across,
                     sides.bottom + down, sides.mode,       sides.fill};
        }
        Draws draws(key_, step.stream);
        return pad(sides) && crop_anywhere(step.size, draws);
    }

    bool operator()(const RandomResizedCrop& step) {
        Draws draws(key_, step.stream);
        return crop_random_box(step, draws) &&
               (*this)(Resize{step.resize.size, step.random_filter ? any_filter(draws) : step.resize.filter});
    }

    bool operator()(const RandomFlip& step) {
        const bool drawn = Draws(key_, step.stream).uniform() < step.probability;
        return !drawn || (*this)(Mirror{step.vertical});
    }

    bool operator()(const Mirror& step) { return add(step, size().width, size().height); }

    bool operator()(const Crop& step) {
        const auto [x, y] = step.box;
        const int left = std::max(-x.first, 0), top = std::max(-y.first, 0);
        return pad({left, top, std::max(x.end() - size().width, 0), std::max(y.end() - size().height, 0)}) &&
               crop(x.first + left, y.first + top, step.box.size());
    }

private:
    Size size() const { return plan_.sizes.back(); }

    bool add(const Edit& edit, int width, int height) {
        plan_.edits.push_back(edit);
        plan_.sizes.push_back({width, height});
        return std::min(width, height) >= 1 && std::max(width, height) <= kLongestSide;
    }

    bool fit(const ResizeToFit& step, double widen, double heighten, Filter filter) {
        const double width = size().width, height = size().height;
        const double across = width / step.resize.size.width, down = height / step.resize.size.height;
        const double shrink = std::max(across, down) * step.longest + std::min(across, down) * (1 - step.longest);
        const double new_width = std::nearbyint(width * widen / shrink),
                     new_height = std::nearbyint(height * heighten / shrink);
        const auto fits = [](double side) { return 1 <= side && side <= kLongestSide; };
        return fits(new_width) && fits(new_height) && (*this)(Resize{{int(new_width), int(new_height)}, filter});
    }

    bool pad(const Pad& sides) {
        const int across = sides.left + sides.right, down = sides.top + sides.bottom;
        return across + down == 0 || add(sides, size().width + across, size().height + down);
    }

    bool crop(int left, int top, Size box) {
        if (left < 0 || top < 0 || left + box.width > size().width || top + box.height > size().height) return false;
        return add(Crop{{{left, box.width}, {top, box.height}}}, box.width, box.height);
    }

    bool crop_anywhere(Size box, Draws& draws) {
        const int top = draws.below(size().height - box.height + 1);
        const int left = draws.below(size().width - box.width + 1);
        return crop(left, top, box);
    }

    bool crop_random_box(const RandomResizedCrop& step, Draws& draws) {
        const double width = size().width, height = size().height;
        const auto [narrowest, widest] = step.ratio;
        for (int attempt = 0; attempt < kCropAttempts; ++attempt) {
            const double area = width * height * draws.uniform(step.scale[0], step.scale[1]);
            const double aspect = std::exp(draws.uniform(std::log(narrowest), std::log(widest)));
            const double across = std::nearbyint(std::sqrt(area * aspect)),
                         down = std::nearbyint(std::sqrt(area / aspect));
            if (!std::isfinite(across) || !std::isfinite(down)) return false;
            if (0 < across && across <= width && 0 < down && down <= height)
                return crop_anywhere({int(across), int(down)}, draws);
        }
        Size box = size();
        if (width / height < narrowest) {
            box.height = int(std::nearbyint(width / narrowest));
        } else if (width / height > widest) {
            box.width = int(std::nearbyint(height * widest));
        }
        return crop((size().width - box.width) / 2, (size().height - box.height) / 2, box);
    }

    const uint64_t key_;
    Plan& plan_;
};

}  // namespace

bool resolve(const Geometry& geometry, Size size, uint64_t key, Plan& plan) {
    plan.edits.clear();
    plan.sizes.assign(1, size);
    Resolver resolver(key, plan);
    return std::all_of(geometry.begin(), geometry.end(), [&](const Step& step) { return std::visit(resolver, step); });
}

}  // namespace feedline
