#include "colour/levels.h"

#include <numeric>

#include "avx2.h"
#include "colour/runs.h"

namespace feedline::colour {
namespace {

#ifdef FEEDLINE_AVX2
// Returns how many pixels it has done. A shuffle looks up 16 entries, and gives zero for a negative index. So a level
// that is lowered by 16 again and again picks an entry from each row of the table up to its own. With every row XORed
// with the one before, all cancel out but the last. The two halves of the table are treated apart.
FEEDLINE_AVX2 int map_with_avx2(const uint8_t* levels, const uint8_t* table, int count, uint8_t* out) {
    __m256i rows[16];
    for (int row = 0; row < 16; ++row) rows[row] = _mm256_broadcastsi128_si256(load_128(table + 16 * row));
    for (int row = 15; row > 0; --row) {
        if (row != 8) rows[row] = _mm256_xor_si256(rows[row], rows[row - 1]);
    }
    int x = 0;
    for (; x + 32 <= count; x += 32) {
        const __m256i level = load_256(levels + x);
        __m256i index = _mm256_and_si256(level, _mm256_set1_epi8(127));
        __m256i dark = _mm256_setzero_si256(), bright = dark;
        for (int row = 0; row < 8; ++row) {
            dark = _mm256_xor_si256(dark, _mm256_shuffle_epi8(rows[row], index));
            bright = _mm256_xor_si256(bright, _mm256_shuffle_epi8(rows[8 + row], index));
            index = _mm256_sub_epi8(index, _mm256_set1_epi8(16));
        }
        store_256(out + x, _mm256_blendv_epi8(dark, bright, level));
    }
    return x;
}
#endif

void map_run(const uint8_t* levels, const uint8_t* table, int count, uint8_t* __restrict out) {
    int x = 0;
#ifdef FEEDLINE_AVX2
    if (use_avx2()) x = map_with_avx2(levels, table, count, out);
#endif
    for (; x < count; ++x) out[x] = table[levels[x]];
}

FEEDLINE_INLINE void widen_range(const uint8_t* levels, int count, uint8_t& darkest, uint8_t& brightest) {
    uint8_t low = darkest, high = brightest;
    for (int x = 0; x < count; ++x) low = std::min(low, levels[x]), high = std::max(high, levels[x]);
    darkest = low, brightest = high;
}

// `change(channel, entries)` is given a table that leaves each level as it is.
template <class Change>
void map_each_channel(const Planes& source, const Planes& target, Change change) {
    uint8_t table[3 * kLevels];
    std::iota(table, table + sizeof table, uint8_t(0));
    for (int channel = 0; channel < source.channels; ++channel) change(channel, table + channel * kLevels);
    map_levels(source, {table, source.channels * kLevels}, target);
}

}  // namespace

void map_levels(const Planes& source, Bytes table, const Planes& target) {
    for (int channel = 0; channel < source.channels; ++channel) {
        const uint8_t* const entries = table.data + (table.size == kLevels ? 0 : channel * kLevels);
        for_each_run({source, target},
                     [&](Run run) { map_run(run.in(source, channel), entries, run.count, run.in(target, channel)); });
    }
}

std::array<uint64_t, kLevels> histogram(const Planes& source, int channel) {
    // Neighbours often have one level. With counters of their own, they need not wait for each other.
    constexpr int kWays = 4;
    uint64_t counts[kLevels][kWays] = {};
    for_each_run({source}, [&](Run run) {
        const uint8_t* const levels = run.in(source, channel);
        int x = 0;
        for (; x + kWays <= run.count; x += kWays) {
            for (int way = 0; way < kWays; ++way) ++counts[levels[x + way]][way];
        }
        for (; x < run.count; ++x) ++counts[levels[x]][0];
    });
    std::array<uint64_t, kLevels> totals{};
    for (size_t level = 0; level < kLevels; ++level) {
        for (const uint64_t count : counts[level]) totals[level] += count;
    }
    return totals;
}

void auto_contrast(const Planes& source, const Planes& target) {
    map_each_channel(source, target, [&](int channel, uint8_t* entries) {
        uint8_t low = 255, high = 0;
        for_each_run({source}, [&](Run run) { dispatch<widen_range>(run.in(source, channel), run.count, low, high); });
        if (high <= low) return;
        const double scale = 255.0 / (high - low), offset = -low * scale;
        for (int level = low; level <= high; ++level) entries[level] = std::clamp(int(level * scale + offset), 0, 255);
    });
}

void equalize(const Planes& source, const Planes& target) {
    map_each_channel(source, target, [&](int channel, uint8_t* entries) {
        const auto counts = histogram(source, channel);
        const uint64_t brightest = *std::find_if(counts.rbegin(), counts.rend(), [](uint64_t count) { return count; });
        const uint64_t step = (uint64_t(source.width) * source.height - brightest) / 255;
        if (step == 0) return;
        uint64_t darker = step / 2;
        for (size_t level = 0; level < kLevels; darker += counts[level++])
            entries[level] = std::min<uint64_t>(darker / step, 255);
    });
}

}  // namespace feedline::colour
