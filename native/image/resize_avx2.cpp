// Each weight is split in a low and a high part, so that 16-bit multiplies give Pillow's exact sums.
#include "avx2.h"
#include "image/resize.h"

#ifdef FEEDLINE_AVX2
namespace feedline {
namespace {

constexpr int kLowBits = 11;
constexpr int kGroup = 8;  // A vector holds this many outputs. Each half takes its inputs from 16 consecutive bytes.

int16_t low_part(int32_t weight) {
    return weight & ((1 << kLowBits) - 1);
}

int16_t high_part(int32_t weight) {
    return weight >> kLowBits;
}

struct Sums {
    __m256i low, high;

    FEEDLINE_AVX2_INLINE static Sums of(__m256i pairs, __m256i low_weights, __m256i high_weights) {
        return {_mm256_madd_epi16(pairs, low_weights), _mm256_madd_epi16(pairs, high_weights)};
    }

    FEEDLINE_AVX2_INLINE void add(Sums other) {
        low = _mm256_add_epi32(low, other.low);
        high = _mm256_add_epi32(high, other.high);
    }

    // Returns the sums with one bit more than the result has, which to_bytes() rounds away.
    FEEDLINE_AVX2_INLINE __m256i doubled() const {
        return _mm256_srai_epi32(_mm256_add_epi32(low, _mm256_slli_epi32(high, kLowBits)), kWeightBits - 1);
    }
};

FEEDLINE_AVX2_INLINE __m256i to_bytes(const Sums (&sums)[4]) {
    const __m256i zero = _mm256_setzero_si256();
    return _mm256_packus_epi16(_mm256_avg_epu16(_mm256_packus_epi32(sums[0].doubled(), sums[1].doubled()), zero),
                               _mm256_avg_epu16(_mm256_packus_epi32(sums[2].doubled(), sums[3].doubled()), zero));
}

int first_input(const Taps& taps, int output) {
    return taps.inputs(std::min(output, taps.outputs() - 1)).first;
}

// A group's weights are a vector that holds its two offsets, a shuffle that picks each output's first two inputs, and
// then the low and the high parts for each pair of taps.
size_t group_size(const Taps& taps) {
    return 16 * size_t(2 + taps.width());
}

// With `KnownPairs`, one read of a row must hold all of a group's taps. Otherwise each pair of taps has its own.
template <int KnownPairs>
FEEDLINE_AVX2_INLINE void across_in_groups(const Taps& taps, const int16_t* group, const FourRows rows) {
    const int pairs = KnownPairs ? KnownPairs : taps.width() / 2, outputs = taps.outputs();
    for (int x = 0; x < outputs; x += kGroup, group += 32 + 32 * pairs) {
        const ptrdiff_t left = load<int32_t>(group), right = load<int32_t>(group + 2);
        const __m256i first_shuffle = load_256(group + 16);
        Sums sums[kRowsAtOnce] = {};
#pragma GCC unroll 4
        for (int pair = 0; pair < pairs; ++pair) {
            const __m256i low = load_256(group + 32 + 32 * pair), high = load_256(group + 48 + 32 * pair);
            const __m256i shuffle = _mm256_add_epi16(first_shuffle, _mm256_set1_epi16(KnownPairs ? 2 * pair : 0));
#pragma GCC unroll 4
            for (int row = 0; row < kRowsAtOnce; ++row) {
                const uint8_t* const source = rows.source[row] + (KnownPairs ? 0 : 2 * pair);
                const __m256i bytes = _mm256_set_m128i(load_128(source + right), load_128(source + left));
                sums[row].add(Sums::of(_mm256_shuffle_epi8(bytes, shuffle), low, high));
            }
        }
        const __m256i bytes = _mm256_permutevar8x32_epi32(to_bytes(sums), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        store_quarters(bytes, rows.target[0] + x, rows.target[1] + x, rows.target[2] + x, rows.target[3] + x);
    }
}

// Handles a strong reduction one output at a time. A vector holds eight taps, with their low parts in one half and
// their high parts in the other.
FEEDLINE_AVX2_INLINE void across_one_by_one(const Taps& taps, const int16_t* weights, const FourRows rows) {
    const __m256i widen =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 1, -1, 2, -1, 3, -1, 4, -1, 5, -1, 6, -1, 7, -1));
    const int outputs = taps.outputs(), width = round_up(taps.width(), 8);
    for (int x = 0; x < outputs; ++x, weights += 2 * width) {
        const Span inputs = taps.inputs(x);
        __m256i sums[kRowsAtOnce] = {};
        for (int tap = 0; tap < inputs.count; tap += 8) {
            const __m256i parts = load_256(weights + 2 * tap);
#pragma GCC unroll 4
            for (int row = 0; row < kRowsAtOnce; ++row) {
                const __m256i bytes = _mm256_set1_epi64x(load<int64_t>(rows.source[row] + inputs.first + tap));
                sums[row] = _mm256_add_epi32(sums[row], _mm256_madd_epi16(_mm256_shuffle_epi8(bytes, widen), parts));
            }
        }
        const __m256i parts =
            _mm256_hadd_epi32(_mm256_hadd_epi32(sums[0], sums[1]), _mm256_hadd_epi32(sums[2], sums[3]));
        __m128i total =
            _mm_add_epi32(_mm256_castsi256_si128(parts), _mm_slli_epi32(_mm256_extracti128_si256(parts, 1), kLowBits));
        total = _mm_srai_epi32(_mm_add_epi32(total, _mm_set1_epi32(1 << (kWeightBits - 1))), kWeightBits);
        total = _mm_packs_epi32(total, total);
        const uint32_t bytes = _mm_cvtsi128_si32(_mm_packus_epi16(total, total));
#pragma GCC unroll 4
        for (int row = 0; row < kRowsAtOnce; ++row) rows.target[row][x] = bytes >> 8 * row;
    }
}

// Writes the low parts of each pair of an output's weights as one word, and their high parts as the next.
FEEDLINE_INLINE void split_pairs(const int32_t* weights, int pairs, uint32_t* parts) {
    for (int tap = 0; tap < 2 * pairs; tap += 2) {
        parts[tap] = uint32_t(low_part(weights[tap + 1])) << 16 | uint16_t(low_part(weights[tap]));
        parts[tap + 1] = uint32_t(high_part(weights[tap + 1])) << 16 | uint16_t(high_part(weights[tap]));
    }
}

// Holds two rows of the source, and their weights.
struct RowPair {
    const uint8_t *upper, *lower;
    __m256i low, high;

    // If the last row has no partner, it stands in for one, with a weight of zero.
    FEEDLINE_AVX2_INLINE static RowPair at(const Planes& inputs, const uint32_t* parts, int tap) {
        return {inputs.row(0, tap), inputs.row(0, std::min(tap + 1, inputs.height - 1)), _mm256_set1_epi32(parts[tap]),
                _mm256_set1_epi32(parts[tap + 1])};
    }

    FEEDLINE_AVX2_INLINE void add_to(Sums (&sums)[4], ptrdiff_t offset) const {
        const __m256i above = load_256(upper + offset), below = load_256(lower + offset), zero = _mm256_setzero_si256();
        const __m256i left = _mm256_unpacklo_epi8(above, below), right = _mm256_unpackhi_epi8(above, below);
        sums[0].add(Sums::of(_mm256_unpacklo_epi8(left, zero), low, high));
        sums[1].add(Sums::of(_mm256_unpackhi_epi8(left, zero), low, high));
        sums[2].add(Sums::of(_mm256_unpacklo_epi8(right, zero), low, high));
        sums[3].add(Sums::of(_mm256_unpackhi_epi8(right, zero), low, high));
    }
};

// The first pairs of rows stay in registers. If there are `More`, their weights are fetched for each vector.
template <int KnownPairs, bool More = false>
FEEDLINE_AVX2_INLINE void down_row(const Planes inputs, const int32_t* weights, uint32_t* parts, const Planes target,
                                   int y) {
    split_pairs(weights, More ? divide_up(inputs.height, 2) : KnownPairs, parts);
    RowPair known[KnownPairs];
#pragma GCC unroll 4
    for (int pair = 0; pair < KnownPairs; ++pair) known[pair] = RowPair::at(inputs, parts, 2 * pair);
    for (int channel = 0; channel < target.channels; ++channel) {
        for (int x = 0; x < target.width; x += 32) {
            const ptrdiff_t offset = channel * inputs.channel_stride + x;
            Sums sums[4] = {};
#pragma GCC unroll 4
            for (const RowPair& pair : known) pair.add_to(sums, offset);
            if constexpr (More) {
                for (int tap = 2 * KnownPairs; tap < inputs.height; tap += 2)
                    RowPair::at(inputs, parts, tap).add_to(sums, offset);
            }
            store_256(target.row(channel, y) + x, to_bytes(sums));
        }
    }
}

}  // namespace

void AcrossAvx2::prepare(const Taps& taps) {
    // A group reads 16 bytes from each of its taps on, even where the row ends and the weights are zero.
    int spread = 0;
    for (int x = 0; x < taps.outputs(); x += kGroup / 2)
        spread = std::max(spread, first_input(taps, x + kGroup / 2 - 1) - first_input(taps, x));
    in_groups_ = taps.width() + 16 <= int(kSlack) && spread + 2 <= 16;
    pairs_in_one_read_ = spread + taps.width() <= 16 ? taps.width() / 2 : 0;
    const size_t width = round_up(taps.width(), 8), groups = divide_up(taps.outputs(), kGroup);
    const size_t size = in_groups_ ? groups * group_size(taps) : 2 * width * taps.outputs();
    int16_t* const weights = weights_.reserve(size);
    std::fill_n(weights, size, 0);
    for (int x = 0; x < taps.outputs(); ++x) {
        const int32_t* const exact = taps.weights(x);
        if (!in_groups_) {
            for (int tap = 0; tap < taps.width(); ++tap) {
                int16_t* const place = weights + 2 * width * x + tap / 8 * 16 + tap % 8;
                place[0] = low_part(exact[tap]), place[8] = high_part(exact[tap]);
            }
            continue;
        }
        int16_t* const group = weights + x / kGroup * group_size(taps);
        const int member = x % kGroup, base = first_input(taps, x - x % (kGroup / 2));
        store<int32_t>(group + member / (kGroup / 2) * 2, base);
        // A shuffle index with its top bit set gives zero, which widens the byte before it.
        store<uint32_t>(group + 16 + 2 * member, 0x80018000 + 0x10001 * (first_input(taps, x) - base));
        for (int tap = 0; tap < taps.width(); tap += 2) {
            int16_t* const place = group + 32 + 16 * tap + 2 * member;
            place[0] = low_part(exact[tap]), place[16] = high_part(exact[tap]);
            place[1] = low_part(exact[tap + 1]), place[17] = high_part(exact[tap + 1]);
        }
    }
}

FEEDLINE_AVX2 void AcrossAvx2::run(const Taps& taps, const Planes& source, const Planes& target) const {
    for (int channel = 0; channel < source.channels; ++channel) {
        for (int top = 0; top < source.height; top += kRowsAtOnce) {
            const FourRows rows(source, target, channel, top);
            if (!in_groups_) {
                across_one_by_one(taps, weights_.data(), rows);
            } else if (pairs_in_one_read_ == 1) {
                across_in_groups<1>(taps, weights_.data(), rows);
            } else if (pairs_in_one_read_ == 2) {
                across_in_groups<2>(taps, weights_.data(), rows);
            } else if (pairs_in_one_read_ == 3) {
                across_in_groups<3>(taps, weights_.data(), rows);
            } else {
                across_in_groups<0>(taps, weights_.data(), rows);
            }
        }
    }
}

FEEDLINE_AVX2 void resize_down_avx2(const Taps& taps, Span outputs, const Planes& source, const Planes& target,
                                    Buffer<uint32_t>& scratch) {
    uint32_t* const parts = scratch.reserve(taps.width());
    const int top = taps.inputs(outputs.first).first;
    for (int y = outputs.first; y < outputs.end(); ++y) {
        const Planes inputs = source.rows({taps.inputs(y).first - top, taps.inputs(y).count});
        if (inputs.height <= 2) {
            down_row<1>(inputs, taps.weights(y), parts, target, y);
        } else if (inputs.height <= 4) {
            down_row<2>(inputs, taps.weights(y), parts, target, y);
        } else if (inputs.height <= 6) {
            down_row<3>(inputs, taps.weights(y), parts, target, y);
        } else {
            down_row<1, true>(inputs, taps.weights(y), parts, target, y);
        }
    }
}

}  // namespace feedline
#endif
