#include "augment/mixing.h"

#include <stdexcept>
#include <type_traits>

#include "avx2.h"
#include "draws.h"

namespace feedline::augment {
namespace {

// Compilers would turn a constant power into products, which round differently from Python's.
double power(double base, volatile double exponent) {
    return std::pow(base, exponent);
}

double log_gamma_draw(double shape, Draws& draws) {
    const double scale = shape + 2.0 / 3;
    while (true) {
        const double normal = draws.normal(), cube = power(1 + normal / std::sqrt(9 * scale), 3);
        if (cube > 0 && std::log(1 - draws.uniform()) < power(normal, 2) / 2 + scale * (1 - cube + std::log(cube)))
            return std::log(scale * cube) + std::log(1 - draws.uniform()) / shape;
    }
}

double symmetric_beta(double alpha, Draws& draws) {
    const double first = log_gamma_draw(alpha, draws);
    return 0.5 + 0.5 * std::tanh((first - log_gamma_draw(alpha, draws)) / 2);
}

std::array<int64_t, 2> draw_span(const Mixer& mixer, int64_t side, double share, Draws& draws) {
    if (mixer.sides) {
        const auto shortest = int64_t(side * (*mixer.sides)[0]), longest = int64_t(side * (*mixer.sides)[1]);
        const int64_t length = shortest + draws.below(longest - shortest), start = draws.below(side - length + 1);
        return {start, start + length};
    }
    const int64_t length = int64_t(side * std::sqrt(1 - share)), centre = draws.below(side);
    return {std::max<int64_t>(centre - length / 2, 0), std::min(centre + (length + 1) / 2, side)};
}

// Says which items of one line of a sample change.
struct Part {
    size_t first = 0, count = 0;

    FEEDLINE_INLINE Part(const MixedBatch& batch, const Blend& blend, size_t y) {
        if (!blend.has_box()) {
            count = blend.share == 1 ? 0 : batch.width * batch.depth;
        } else if (blend.top <= y && y < blend.bottom) {
            first = size_t(blend.left) * batch.depth;
            count = size_t(blend.right) * batch.depth - first;
        }
    }
};

#ifdef FEEDLINE_AVX2
// Returns how many items it has done. Every processor with AVX2 has these conversions too.
__attribute__((target("avx2,f16c"))) size_t weigh_float16(Float16* own, float kept, const Float16* partner, float taken,
                                                          size_t count) {
    size_t x = 0;
    for (; x + 8 <= count; x += 8) {
        const __m256 ours = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(own + x))) * kept;
        const __m256 theirs = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(partner + x))) * taken;
        const __m256 sum = _mm256_cvtph_ps(_mm256_cvtps_ph(ours, _MM_FROUND_TO_NEAREST_INT)) +
                           _mm256_cvtph_ps(_mm256_cvtps_ph(theirs, _MM_FROUND_TO_NEAREST_INT));
        _mm_storeu_si128(reinterpret_cast<__m128i*>(own + x), _mm256_cvtps_ph(sum, _MM_FROUND_TO_NEAREST_INT));
    }
    return x;
}
#endif

// Both products and their sum are each rounded to the batch's type, as they are in NumPy and torch.
template <class Item>
FEEDLINE_INLINE void take(Item* __restrict own, const Item* __restrict partner, size_t count, const Blend& blend) {
    using Real = std::conditional_t<std::is_same_v<Item, double>, double, float>;
    if (blend.has_box()) {
        std::copy_n(partner, count, own);
        return;
    }
    const Real kept = Real(blend.share), taken = Real(1 - blend.share);
    size_t x = 0;
#ifdef FEEDLINE_AVX2
    if constexpr (std::is_same_v<Item, Float16>) x = use_avx2() ? weigh_float16(own, kept, partner, taken, count) : 0;
#endif
    for (; x < count; ++x) own[x] = Item(Real(Item(Real(own[x]) * kept)) + Real(Item(Real(partner[x]) * taken)));
}

// Goes line by line, so that the batch passes through the CPU's cache once.
template <class Item>
FEEDLINE_INLINE void mix_pair(const MixedBatch& batch, size_t one, const Blend& its_blend, size_t other,
                              const Blend& other_blend, Item* original) {
    const size_t line = batch.width * batch.depth, sample = batch.planes * batch.height * line;
    Item *first = static_cast<Item*>(batch.data) + one * sample,
         *second = static_cast<Item*>(batch.data) + other * sample;
    for (size_t plane = 0; plane < batch.planes; ++plane) {
        for (size_t y = 0; y < batch.height; ++y, first += line, second += line) {
            const Part ours(batch, its_blend, y), theirs(batch, other_blend, y);
            std::copy_n(first + theirs.first, theirs.count, original);
            take(first + ours.first, second + ours.first, ours.count, its_blend);
            take(second + theirs.first, original, theirs.count, other_blend);
        }
    }
}

}  // namespace

Blend Mixer::draw(uint64_t key, int64_t height, int64_t width) const {
    Draws draws(key, 0);
    if (draws.uniform() >= probability) return {};
    const bool switches = draws.uniform() < switch_probability;
    if (!(cutmix_alpha != 0 && (switches || mixup_alpha == 0))) return {symmetric_beta(mixup_alpha, draws)};
    double share = symmetric_beta(cutmix_alpha, draws);
    if (std::isnan(share) && !sides) throw std::invalid_argument("cutmix_alpha is too small to draw from; raise it");
    const auto [top, bottom] = draw_span(*this, height, share, draws);
    const auto [left, right] = draw_span(*this, width, share, draws);
    if (corrects || sides) share = 1 - double((bottom - top) * (right - left)) / double(height * width);
    return {share, double(top), double(bottom), double(left), double(right)};
}

void mix(const MixedBatch& batch, const Blend* blends) {
    with_type(batch.dtype, [&](auto item) {
        using Item = decltype(item);
        Buffer<Item> buffer;
        Item* const original = buffer.reserve(batch.width * batch.depth);
        const size_t half = batch.count / 2, last = batch.count - 1;
        if (half > 0 && batch.count % 2) dispatch<mix_pair<Item>>(batch, last, blends[last], 0, Blend{}, original);
        for (size_t row = 0; row < half; ++row)
            dispatch<mix_pair<Item>>(batch, row, blends[row], half + row, blends[half + row], original);
    });
}

}  // namespace feedline::augment
