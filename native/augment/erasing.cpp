#include "augment/erasing.h"

#include "draws.h"

namespace feedline::augment {
namespace {

constexpr int kAttempts = 10;

// NumPy's logarithm, which defines the noise, differs from the C library's in its last bits on some processors. That
// shows only in a value which lies almost halfway between two floats, as one in twenty million does.
FEEDLINE_INLINE bool may_round_either_way(double value) {
    constexpr uint32_t kDropped = (1 << 29) - 1, kHalf = 1 << 28, kMargin = 12;
    return ((uint32_t(load<uint64_t>(&value)) - kHalf + kMargin) & kDropped) <= 2 * kMargin;
}

// Draws `2 * pairs` values by the Box-Muller method. Returns false if NumPy might round one differently.
bool draw_noise(uint64_t key, size_t pairs, const double* directions, float* values) {
    bool is_doubtful = false;
    for (size_t index = 0; index < pairs; ++index) {
        const uint64_t bits = word(key, index);
        const double radius = std::sqrt(-2 * std::log((int64_t(bits / kDirections) + 0.5) * 0x1p-52));
        for (size_t half = 0; half < 2; ++half) {
            const double value = directions[half * kDirections + bits % kDirections] * radius;
            is_doubtful |= may_round_either_way(value);
            values[half * pairs + index] = float(value);
        }
    }
    return !is_doubtful;
}

// Writes `value(channel, number)` to the box, whose pixels are numbered row by row.
template <class Value>
void fill_box(const Target& sample, Size size, Box box, Value value) {
    using Item = decltype(value(0, 0));
    const size_t step = sample.channels_last ? sample.channels : 1;
    const size_t plane = sample.channels_last ? 1 : size_t(size.width) * size.height;
    for (int channel = 0; channel < sample.channels; ++channel) {
        for (size_t y = 0; y < size_t(box.y.count); ++y) {
            Item* const row = static_cast<Item*>(sample.data) + channel * plane +
                              ((box.y.first + y) * size.width + box.x.first) * step;
            for (int x = 0; x < box.x.count; ++x) row[x * step] = value(channel, y * box.x.count + x);
        }
    }
}

template <class Bits>
void fill_with_colour(const Target& sample, Size size, Box box, std::array<uint64_t, 3> colour) {
    fill_box(sample, size, box, [=](int channel, size_t) { return Bits(colour[channel]); });
}

bool fill(const Eraser& eraser, const Erasing& erasing, const Target& sample, Size size, Box box, uint64_t seed) {
    if (erasing.fill == Erasing::Fill::kColour) {
        if (eraser.item_size == 1) fill_with_colour<uint8_t>(sample, size, box, erasing.colour);
        if (eraser.item_size == 2) fill_with_colour<uint16_t>(sample, size, box, erasing.colour);
        if (eraser.item_size == 4) fill_with_colour<uint32_t>(sample, size, box, erasing.colour);
        if (eraser.item_size == 8) fill_with_colour<uint64_t>(sample, size, box, erasing.colour);
        return true;
    }
    const bool per_pixel = erasing.fill == Erasing::Fill::kNoisePerPixel;
    const size_t each = per_pixel ? size_t(box.x.count) * box.y.count : 1;
    const size_t pairs = divide_up<size_t>(each * sample.channels, 2);
    thread_local Buffer<float> buffer;
    float* const noise = buffer.reserve(2 * pairs);
    if (!draw_noise(seed, pairs, eraser.directions.data(), noise)) return false;
    with_type(eraser.dtype, [&](auto item) {
        fill_box(sample, size, box, [=](int channel, size_t number) {
            return decltype(item)(noise[channel * each + (per_pixel ? number : 0)]);
        });
    });
    return true;
}

}  // namespace

bool Eraser::erase(const Target& sample, Size size, uint64_t key) const {
    for (const Erasing& erasing : erasings) {
        Draws draws(key, erasing.stream);
        if (draws.uniform() >= erasing.probability) continue;
        const int count = erasing.count[0] + draws.below(erasing.count[1] - erasing.count[0] + 1);
        // The noise is seeded from the far end of the stream, which the boxes' draws never reach.
        uint64_t seed_counter = (erasing.stream + 1) << 32;
        for (int turn = 0; turn < count; ++turn) {
            for (int attempt = 0; attempt < kAttempts; ++attempt) {
                const double area = draws.uniform(erasing.area[0], erasing.area[1]) * size.height * size.width / count;
                const double aspect = std::exp(draws.uniform(erasing.log_aspect[0], erasing.log_aspect[1]));
                const double down = std::nearbyint(std::sqrt(area * aspect));
                const double across = std::nearbyint(std::sqrt(area / aspect));
                if (!std::isfinite(down + across)) return false;
                if (down >= size.height || across >= size.width) continue;
                const Span rows{draws.below(size.height - int(down) + 1), int(down)};
                const Span columns{draws.below(size.width - int(across) + 1), int(across)};
                if (!fill(*this, erasing, sample, size, {columns, rows}, word(key, --seed_counter))) return false;
                break;
            }
        }
    }
    return true;
}

}  // namespace feedline::augment
