// Each weight is split in three signed bytes, its digits, so that multiplies of bytes give Pillow's exact sums. One
// instruction weighs a quad, which is four neighbouring taps.
#include "avx512.h"
#include "image/resize.h"

#ifdef FEEDLINE_AVX512
namespace feedline {
namespace {

constexpr int kDigits = 3;
constexpr int kOutputs = 16;  // A vector holds this many sums.

int quads_of(int taps) {
    return divide_up(taps, 4);
}

// Writes each digit of a quad's weights as one word, `stride` words apart. Three digits hold weights of up to 1.99, and
// no filter's pass 1.3.
FEEDLINE_INLINE void split_quad(const Taps& taps, int output, int quad, uint32_t* digits, int stride) {
    const int32_t* const weights = taps.weights(output) + 4 * quad;
    const __m128i four = 4 * quad + 2 < taps.width() ? _mm_loadu_si128(reinterpret_cast<const __m128i*>(weights))
                                                     : _mm_loadu_si64(weights);
    const __m128i middles = _mm_set1_epi32(0x808080), bytes = _mm_add_epi32(four, middles) ^ middles;
    const __m128i riffled = _mm_unpacklo_epi8(bytes, _mm_srli_si128(bytes, 8));
    uint32_t words[4];
    store(words, _mm_unpacklo_epi8(riffled, _mm_srli_si128(riffled, 8)));
    for (int digit = 0; digit < kDigits; ++digit) digits[digit * stride] = words[digit];
}

struct DigitSums {
    __m512i sums[kDigits];

    FEEDLINE_AVX512_INLINE static DigitSums start() {
        return {{_mm512_set1_epi32(1 << (kWeightBits - 1)), _mm512_setzero_si512(), _mm512_setzero_si512()}};
    }

    FEEDLINE_AVX512_INLINE void add(__m512i quads, const __m512i (&digits)[kDigits]) {
#pragma GCC unroll 3
        for (int digit = 0; digit < kDigits; ++digit)
            sums[digit] = _mm512_dpbusd_epi32(sums[digit], quads, digits[digit]);
    }

    // Adds the last quad, and returns the results. Each digit's sum goes on from the one below, which saves additions.
    template <bool IsOnly>
    FEEDLINE_AVX512_INLINE __m512i finish(__m512i quads, const __m512i (&digits)[kDigits]) const {
        __m512i total = _mm512_dpbusd_epi32(sums[0], quads, digits[0]);
#pragma GCC unroll 2
        for (int digit = 1; digit < kDigits; ++digit) {
            total = _mm512_srai_epi32(total, 8);
            total = _mm512_dpbusd_epi32(IsOnly ? total : _mm512_add_epi32(total, sums[digit]), quads, digits[digit]);
        }
        return _mm512_srai_epi32(total, kWeightBits - 16);
    }
};

FEEDLINE_AVX512_INLINE __m512i clamped_bytes(const __m512i (&results)[4]) {
    return _mm512_packus_epi16(_mm512_packs_epi32(results[0], results[1]), _mm512_packs_epi32(results[2], results[3]));
}

// Weighs the quads that `inputs` gives for four vectors of outputs. KnownQuads is zero if their number varies.
template <int KnownQuads, class Inputs>
FEEDLINE_AVX512_INLINE __m512i weigh_quads(const Inputs& inputs, int count) {
    const int last = (KnownQuads ? KnownQuads : count) - 1;
    DigitSums sums[4] = {DigitSums::start(), DigitSums::start(), DigitSums::start(), DigitSums::start()};
    __m512i quads[4], digits[kDigits], results[4];
    for (int quad = 0; quad < last; ++quad) {
        inputs.fetch(quad, quads, digits);
#pragma GCC unroll 4
        for (int index = 0; index < 4; ++index) sums[index].add(quads[index], digits);
    }
    inputs.fetch(last, quads, digits);
#pragma GCC unroll 4
    for (int index = 0; index < 4; ++index) results[index] = sums[index].finish<KnownQuads == 1>(quads[index], digits);
    return clamped_bytes(results);
}

// Gives the inputs of kOutputs neighbouring outputs in four rows. For each quad, the weights are a shuffle that picks
// the inputs, and then the digits.
struct InputsAcross {
    static constexpr int kWordsPerQuad = kOutputs * (1 + kDigits);

    const uint32_t* weights;
    __m512i rows[4];

    FEEDLINE_AVX512_INLINE void fetch(int quad, __m512i (&quads)[4], __m512i (&digits)[kDigits]) const {
        const uint32_t* const shuffle = weights + quad * kWordsPerQuad;
#pragma GCC unroll 4
        for (int row = 0; row < 4; ++row) quads[row] = _mm512_permutexvar_epi8(load_512(shuffle), rows[row]);
#pragma GCC unroll 3
        for (int digit = 0; digit < kDigits; ++digit) digits[digit] = load_512(shuffle + kOutputs * (1 + digit));
    }
};

template <int KnownQuads>
FEEDLINE_AVX512_INLINE void across_by_quads(const Taps& taps, const uint32_t* weights, const Planes source,
                                            const Planes target) {
    const __m512i by_row = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    const int quads = quads_of(taps.width()), outputs = taps.outputs();
    for (int channel = 0; channel < source.channels; ++channel) {
        for (int top = 0; top < source.height; top += 4) {
            const FourRows rows(source, target, channel, top);
            InputsAcross inputs{weights, {}};
            for (int x = 0; x < outputs; x += kOutputs, inputs.weights += quads * InputsAcross::kWordsPerQuad) {
                const ptrdiff_t first = taps.inputs(x).first;
#pragma GCC unroll 4
                for (int row = 0; row < 4; ++row) inputs.rows[row] = load_512(rows.source[row] + first);
                const __m512i bytes = _mm512_permutexvar_epi32(by_row, weigh_quads<KnownQuads>(inputs, quads));
                store(rows.target[0] + x, _mm512_castsi512_si128(bytes));
                store(rows.target[1] + x, _mm512_extracti32x4_epi32(bytes, 1));
                store(rows.target[2] + x, _mm512_extracti32x4_epi32(bytes, 2));
                store(rows.target[3] + x, _mm512_extracti32x4_epi32(bytes, 3));
            }
        }
    }
}

// Gives the inputs of 64 neighbouring outputs of one row. The last input stands in for those that have no weight.
struct InputsDown {
    const uint32_t* weights;
    const uint8_t* first;
    ptrdiff_t stride;
    int last;

    FEEDLINE_AVX512_INLINE void fetch(int quad, __m512i (&quads)[4], __m512i (&digits)[kDigits]) const {
        __m512i rows[4];
#pragma GCC unroll 4
        for (int row = 0; row < 4; ++row) rows[row] = load_512(first + std::min(4 * quad + row, last) * stride);
        const __m512i upper[] = {_mm512_unpacklo_epi8(rows[0], rows[1]), _mm512_unpackhi_epi8(rows[0], rows[1])};
        const __m512i lower[] = {_mm512_unpacklo_epi8(rows[2], rows[3]), _mm512_unpackhi_epi8(rows[2], rows[3])};
#pragma GCC unroll 2
        for (int half = 0; half < 2; ++half) {
            quads[2 * half] = _mm512_unpacklo_epi16(upper[half], lower[half]);
            quads[2 * half + 1] = _mm512_unpackhi_epi16(upper[half], lower[half]);
        }
#pragma GCC unroll 3
        for (int digit = 0; digit < kDigits; ++digit)
            digits[digit] = _mm512_set1_epi32(weights[kDigits * quad + digit]);
    }
};

template <int KnownQuads>
FEEDLINE_AVX512_INLINE void down_by_quads(const Planes inputs, const uint32_t* weights, const Planes target, int y) {
    for (int channel = 0; channel < target.channels; ++channel) {
        for (int x = 0; x < target.width; x += 64) {
            const InputsDown column{weights, inputs.row(channel, 0) + x, inputs.row_stride, inputs.height - 1};
            store_first(target.row(channel, y) + x, target.width - x,
                        weigh_quads<KnownQuads>(column, quads_of(inputs.height)));
        }
    }
}

}  // namespace

bool AcrossAvx512::prepare(const Taps& taps) {
    const int quads = quads_of(taps.width()), last = taps.outputs() - 1;
    for (int x = 0; x <= last; x += kOutputs) {
        if (taps.inputs(std::min(x + kOutputs - 1, last)).first + taps.width() - taps.inputs(x).first > 64)
            return false;
    }
    const size_t group_size = quads * InputsAcross::kWordsPerQuad;
    uint32_t* const weights = weights_.reserve(divide_up(taps.outputs(), kOutputs) * group_size);
    for (int x = 0; x < round_up(taps.outputs(), kOutputs); ++x) {
        const int output = std::min(x, last), offset = taps.inputs(output).first - taps.inputs(x - x % kOutputs).first;
        uint32_t* word = weights + x / kOutputs * group_size + x % kOutputs;
        for (int quad = 0; quad < quads; ++quad, word += InputsAcross::kWordsPerQuad) {
            *word = 0x03020100 + 0x01010101 * (offset + 4 * quad);
            split_quad(taps, output, quad, word + kOutputs, kOutputs);
        }
    }
    return true;
}

FEEDLINE_AVX512 void AcrossAvx512::run(const Taps& taps, const Planes& source, const Planes& target) const {
    if (taps.width() <= 4) return across_by_quads<1>(taps, weights_.data(), source, target);
    if (taps.width() <= 8) return across_by_quads<2>(taps, weights_.data(), source, target);
    across_by_quads<0>(taps, weights_.data(), source, target);
}

FEEDLINE_AVX512 void resize_down_avx512(const Taps& taps, Span outputs, const Planes& source, const Planes& target,
                                        Buffer<uint32_t>& scratch) {
    uint32_t* const weights = scratch.reserve(kDigits * quads_of(taps.width()));
    const int top = taps.inputs(outputs.first).first;
    for (int y = outputs.first; y < outputs.end(); ++y) {
        const Planes inputs = source.rows({taps.inputs(y).first - top, taps.inputs(y).count});
        for (int quad = 0; quad < quads_of(inputs.height); ++quad)
            split_quad(taps, y, quad, weights + kDigits * quad, 1);
        if (inputs.height <= 4) {
            down_by_quads<1>(inputs, weights, target, y);
        } else if (inputs.height <= 8) {
            down_by_quads<2>(inputs, weights, target, y);
        } else {
            down_by_quads<0>(inputs, weights, target, y);
        }
    }
}

}  // namespace feedline
#endif
