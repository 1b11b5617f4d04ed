// Reads 32 segments at once, one in each 16-bit lane of a vector, with the Huffman tables in registers.
//
// A burst fetches a few words of the scan for each lane, and takes a fixed number of steps of one symbol. A lane stands
// still once its chunk is over, its words run low, or it meets a symbol that the tables lack. Scalar code deals with
// those lanes between the bursts.
#include "avx512.h"
#include "jpeg/entropy.h"

#ifdef FEEDLINE_AVX512
namespace feedline::jpeg {
namespace {

constexpr int kVectorLanes = 32;
constexpr int kSteps = 18, kWords = 8;
// Aligning the words to the lane's bit costs up to seven bits.
constexpr int kMostBitsBeforeStep = 16 * kWords - 7 - kLongestCompactSymbol;
#ifdef FEEDLINE_FUZZING
constexpr int kFewestSegments = 1;  // A fuzzer's files are small.
#else
constexpr int kFewestSegments = 24;  // With fewer, too many lanes would stand idle.
#endif
// A lane that stands still writes a zero to the coefficient that it would read next, which may be in one more block.
constexpr int kLaneCoefficients = 64 * (kMostChunkBlocks + 1);

static_assert(kMostChunkBlocks * 64 * kLongestSymbol / 8 + 16 < Scan::kPadding, "a chunk may start at the scan's end");
static_assert(kMostChunkBlocks < 32 && kVectorLanes * kLaneCoefficients <= 1 << 16);

constexpr auto kLaneOrigins = vector_of<uint16_t>([](int lane) { return lane * kLaneCoefficients; });
constexpr auto kMagnitudeMasks = vector_of<uint16_t>([](int bits) { return (1 << bits % 16) - 1; });
constexpr auto kSwappedBytes = vector_of<uint8_t>([](int byte) { return byte % 16 ^ 1; });
constexpr __mmask64 kLowBytes = 0x5555555555555555;

class VectorDecoder {
public:
    VectorDecoder(const Frame& frame, const Scan& scan, const Codebook& codebook, Segments& segments,
                  Buffer<int16_t>& scratch)
        : data_(scan.data()),
          codebook_(codebook),
          segments_(segments),
          coefficients_(scratch.reserve(kVectorLanes * kLaneCoefficients)) {
        for (int block = 0; block < kMostChunkBlocks; ++block)
            is_chroma_[block] = frame.component_of(block % frame.blocks_per_mcu()) > 0;
        segments.divide(kMostChunkBlocks, true);
    }

    FEEDLINE_AVX512_INLINE void run() {
        for (int lane = 0; lane < kVectorLanes; ++lane) assign(lane, segments_.start(lanes_[lane]));
        while (busy_ != 0 && !segments_.failed()) {
            for (uint32_t stuck = burst(); stuck != 0; stuck &= stuck - 1) read_long_symbol(__builtin_ctz(stuck));
            uint32_t over = _mm512_mask_cmpeq_epu16_mask(busy_, load_512(cursors_), load_512(ends_));
            for (; over != 0; over &= over - 1) {
                const int lane = __builtin_ctz(over);
                Segment& segment = lanes_[lane];
                segment.bit = bits_[lane];
                assign(lane, segments_.finish_chunk(segment, coefficients_of(lane)) || segments_.start(segment));
            }
        }
    }

private:
    int16_t* coefficients_of(int lane) const { return coefficients_ + lane * kLaneCoefficients; }

    FEEDLINE_AVX512_INLINE void assign(int lane, bool has_chunk) {
        const int count = has_chunk ? 64 * segments_.chunk_blocks(lanes_[lane]) : 0;
        busy_ = (busy_ & ~(1u << lane)) | uint32_t(has_chunk) << lane;
        bits_[lane] = has_chunk ? lanes_[lane].bit : 0;
        cursors_[lane] = 0;
        ends_[lane] = count;
        std::memset(coefficients_of(lane), 0, sizeof(int16_t) * count);
    }

    FEEDLINE_AVX512_INLINE void read_long_symbol(int lane) {
        const int cursor = cursors_[lane];
        const uint64_t window = peek(data_, bits_[lane]);
        const Symbol symbol = codebook_.code(2 * is_chroma_[cursor / 64] + (cursor % 64 != 0)).read(window);
        if (symbol.length == 0) segments_.fail();
        const int last = std::min(cursor + symbol.run, cursor | 63);
        coefficients_of(lane)[last / 64 * 64 + kPlaceOfCoefficient[last % 64]] = symbol.value(window);
        bits_[lane] += symbol.length;
        cursors_[lane] = last + 1;
    }

    FEEDLINE_AVX512_INLINE __m128i bytes_of(int lane) const { return load_128(data_ + bits_[lane] / 8); }

    // Gives the next 16-bit words of each lane, from the start of the byte that it is in.
    FEEDLINE_AVX512_INLINE void fetch(__m512i (&words)[kWords]) const {
#pragma GCC unroll 8
        for (int lane = 0; lane < 8; ++lane) {
            __m512i four = _mm512_inserti32x4(_mm512_castsi128_si512(bytes_of(lane)), bytes_of(lane + 8), 1);
            four = _mm512_inserti32x4(_mm512_inserti32x4(four, bytes_of(lane + 16), 2), bytes_of(lane + 24), 3);
            words[lane] = _mm512_shuffle_epi8(four, load_512(&kSwappedBytes));
        }
        // Three riffles transpose the square of words in each quarter of the vectors.
#pragma GCC unroll 3
        for (int round = 0; round < 3; ++round) {
            __m512i riffled[kWords];
#pragma GCC unroll 4
            for (int index = 0; index < 4; ++index) {
                riffled[2 * index] = _mm512_unpacklo_epi16(words[index], words[index + 4]);
                riffled[2 * index + 1] = _mm512_unpackhi_epi16(words[index], words[index + 4]);
            }
#pragma GCC unroll 8
            for (int index = 0; index < 8; ++index) words[index] = riffled[index];
        }
    }

    // Drops as many bits as the low four bits of `counts` say.
    FEEDLINE_AVX512_INLINE static void shift(__m512i (&words)[kWords], __m512i counts) {
#pragma GCC unroll 8
        for (int word = 0; word < kWords; ++word)
            words[word] = _mm512_shldv_epi16(words[word], words[std::min(word + 1, kWords - 1)], counts);
    }

    // Each range's formula gives less than the right entry for the windows of the others.
    template <int Range>
    FEEDLINE_AVX512_INLINE static __m512i entry_in(__m512i window) {
        constexpr CompactRange range = kCompactRanges[Range];
        const __m512i top = _mm512_srli_epi16(window, 16 - range.bits);
        return Range == 0 ? top : _mm512_subs_epu16(top, _mm512_set1_epi16(range.offset()));
    }

    template <auto Part>
    FEEDLINE_AVX512_INLINE static __m512i look_up(const CompactTable* tables, __m512i entry, __mmask32 is_ac,
                                                  __mmask32 is_chroma) {
        __m512i found[4];
#pragma GCC unroll 4
        for (int code = 0; code < 4; ++code) {
            const uint8_t* const part = tables[code].*Part;
            found[code] = _mm512_maskz_permutex2var_epi8(kLowBytes, load_512(part), entry, load_512(part + 64));
        }
        return _mm512_mask_blend_epi16(is_chroma, _mm512_mask_blend_epi16(is_ac, found[0], found[1]),
                                       _mm512_mask_blend_epi16(is_ac, found[2], found[3]));
    }

    FEEDLINE_AVX512_INLINE static __m512i value_of(__m512i window, __m512i lengths) {
        const __m512i mask = _mm512_permutexvar_epi16(_mm512_srli_epi16(lengths, 4), load_512(&kMagnitudeMasks));
        const __m512i magnitude = _mm512_shldv_epi16(_mm512_setzero_si512(), window, lengths) & mask;
        return _mm512_mask_sub_epi16(magnitude, _mm512_cmplt_epu16_mask(magnitude, magnitude ^ mask), magnitude, mask);
    }

    FEEDLINE_AVX512_INLINE static __m512i destination_of(__m512i cursors) {
        const __m512i places = _mm512_maskz_permutexvar_epi8(kLowBytes, cursors, load_512(&kPlaceOfCoefficient));
        return _mm512_add_epi16((cursors & _mm512_set1_epi16(-64)) | places, load_512(&kLaneOrigins));
    }

    // Scalar stores are quicker than the scatter instruction, and they run while the next step waits for its lookups.
    struct alignas(64) Writes {
        uint16_t destinations[kVectorLanes];
        int16_t values[kVectorLanes];

        FEEDLINE_INLINE void apply(int16_t* coefficients) const volatile {
#pragma GCC unroll 32
            for (int lane = 0; lane < kVectorLanes; ++lane) coefficients[destinations[lane]] = values[lane];
        }
    };

    // Returns the lanes that have met a symbol that the tables lack.
    FEEDLINE_AVX512_INLINE uint32_t burst() {
        const CompactTable* const tables = codebook_.compact;
        int16_t* const coefficients = coefficients_;
        const __m512i ends = load_512(ends_), chroma_blocks = load_512(is_chroma_), ones = _mm512_set1_epi16(1);
        const __m512i last_in_block = _mm512_set1_epi16(63);
        __m512i words[kWords], cursors = load_512(cursors_), used = _mm512_setzero_si512();
        fetch(words);
        shift(words, _mm512_inserti64x4(_mm512_castsi256_si512(_mm512_cvtepi32_epi16(load_512(bits_))),
                                        _mm512_cvtepi32_epi16(load_512(bits_ + 16)), 1) &
                         _mm512_set1_epi16(7));
        Writes writes[kSteps];
        __mmask32 stuck = 0;
#pragma GCC unroll 1
        for (int step = 0; step < kSteps; ++step) {
            const __mmask32 moves = _mm512_mask_cmple_epu16_mask(_mm512_cmplt_epu16_mask(cursors, ends), used,
                                                                 _mm512_set1_epi16(kMostBitsBeforeStep));
            const __mmask32 is_ac = _mm512_test_epi16_mask(cursors, last_in_block);
            const __mmask32 is_chroma =
                _mm512_test_epi16_mask(_mm512_permutexvar_epi16(_mm512_srli_epi16(cursors, 6), chroma_blocks), ones);
            const __m512i entry = _mm512_max_epu16(_mm512_max_epu16(entry_in<0>(words[0]), entry_in<1>(words[0])),
                                                   _mm512_max_epu16(entry_in<2>(words[0]), entry_in<3>(words[0])));
            const __m512i lengths =
                _mm512_maskz_mov_epi16(moves, look_up<&CompactTable::lengths>(tables, entry, is_ac, is_chroma));
            const __m512i advances = look_up<&CompactTable::advances>(tables, entry, is_ac, is_chroma);
            // A run that overshoots lands on the last coefficient, as in the codebook's tables.
            const __m512i next = _mm512_mask_min_epu16(cursors, moves, _mm512_add_epi16(cursors, advances),
                                                       _mm512_add_epi16(cursors | last_in_block, ones));
            _mm512_store_si512(writes[step].values, value_of(words[0], lengths));
            _mm512_store_si512(writes[step].destinations,
                               destination_of(_mm512_max_epu16(_mm512_subs_epu16(next, ones), cursors)));
            stuck = _mm512_mask_testn_epi16_mask(moves, lengths, lengths);
            shift(words, lengths);
            used = _mm512_add_epi16(used, lengths & _mm512_set1_epi16(15));
            cursors = next;
            if (step > 0) writes[step - 1].apply(coefficients);
        }
        _mm512_store_si512(cursors_, cursors);
        add_to(bits_, _mm512_castsi512_si256(used));
        add_to(bits_ + 16, _mm512_extracti64x4_epi64(used, 1));
        writes[kSteps - 1].apply(coefficients);
        return stuck;
    }

    FEEDLINE_AVX512_INLINE static void add_to(uint32_t* bits, __m256i used) {
        _mm512_store_si512(bits, _mm512_add_epi32(load_512(bits), _mm512_cvtepu16_epi32(used)));
    }

    alignas(64) uint32_t bits_[kVectorLanes];
    // A lane's cursor is the coefficient that it reads next, counted through the chunk's blocks in zigzag order.
    alignas(64) uint16_t cursors_[kVectorLanes], ends_[kVectorLanes];
    alignas(64) uint16_t is_chroma_[32] = {};  // This is indexed by the block.
    Segment lanes_[kVectorLanes];
    uint32_t busy_ = 0;
    const uint8_t* const data_;
    const Codebook& codebook_;
    Segments& segments_;
    int16_t* const coefficients_;
};

}  // namespace

FEEDLINE_AVX512 bool read_segments_avx512(const Frame& frame, const Scan& scan, const Codebook& codebook,
                                          Segments& segments, Buffer<int16_t>& scratch) {
    if (!codebook.chroma_shares_codes() || segments.count_if_split(kMostChunkBlocks) < kFewestSegments) return false;
    VectorDecoder(frame, scan, codebook, segments, scratch).run();
    return true;
}

}  // namespace feedline::jpeg
#endif
