#include "augment/operations.h"

#include <numeric>

namespace feedline::augment {
namespace {

// Returns the number of weights if the draw falls past them all.
size_t draw_weighted(const std::vector<double>& weights, Draws& draws) {
    const double drawn = draws.uniform() * std::accumulate(weights.begin(), weights.end(), 0.0);
    size_t number = 0;
    for (double total = 0; number < weights.size() && (total += weights[number]) <= drawn;) ++number;
    return number;
}

struct Augmenter {
    Picture& picture;
    uint64_t key;

    bool apply_all(const Operations& operations) const {
        return std::all_of(operations.begin(), operations.end(),
                           [&](const Operation& operation) { return std::visit(*this, operation.kind); });
    }

    bool operator()(const Geometry& geometry) const { return picture.edit(geometry, key); }

    bool operator()(const Grayscale&) const { return picture.change(Effect::kGrayscale); }

    bool operator()(const Jitter& jitter) const {
        Draws draws(key, jitter.stream);
        for (std::vector<Jitter::Range> left = jitter.ranges; !left.empty();) {
            const auto range = left.begin() + draws.below(left.size());
            if (!picture.change(range->effect, draws.uniform(range->low, range->high))) return false;
            left.erase(range);
        }
        return true;
    }

    bool operator()(const Policy& policy) const {
        Draws draws(key, policy.stream);
        std::vector<double> weights = policy.weights;
        for (int turn = 0; turn < policy.count; ++turn) {
            const size_t number = weights.empty() ? draws.below(policy.options.size()) : draw_weighted(weights, draws);
            if (number >= policy.options.size()) return false;
            if (!weights.empty()) weights[number] = 0;
            for (const Entry& entry : policy.options[number]) {
                if (!std::visit([&](const auto& each) { return each.apply(picture, draws); }, entry)) return false;
            }
        }
        return true;
    }

    bool operator()(const RandomChoice& choice) const {
        Draws draws(key, choice.stream);
        const size_t number = draw_weighted(choice.weights, draws);
        return number < choice.options.size() && apply_all(choice.options[number]);
    }
};

}  // namespace

std::optional<Planes> augmented(const Planes& image, int channels, const Operations& operations, uint64_t key) {
    if (operations.empty()) return image;
    try {
        thread_local const auto picture = std::make_unique<Picture>();
        picture->start(image, channels);
        if (Augmenter{*picture, key}.apply_all(operations)) return picture->planes();
    } catch (const std::bad_alloc&) {
        // Python then tries Pillow, which raises its own error.
    }
    return {};
}

}  // namespace feedline::augment
