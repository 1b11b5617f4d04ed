#include "jpeg/walk.h"

namespace feedline::jpeg {
namespace {

// In a shorter scan, joining the lanes' parts costs more than walking them side by side saves.
constexpr uint32_t kFewestBitsToSplit = 8 * 2048;

// Describes a part of the scan. It is walked until it has `capacity` points, or to the end of the chunk that reaches
// `limit`.
struct Stretch {
    SeekPoint next;  // The MCU after the last of `points` starts here.
    uint32_t limit;
    SeekPoint* points;
    int capacity;
    int count = 0;
    int64_t last_invalid_bit = -1;

    bool is_over() const { return count == capacity || next.bit >= limit; }
    // Only the padding bits of the last byte may be left.
    bool ends_well_at(uint32_t end) const {
        return count == capacity && last_invalid_bit < 0 && round_up(next.bit, 8u) == end;
    }
};

class Walker {
public:
    struct Lane {
        uint32_t bit, cursor;
        int first_block;
        Stretch* stretch;
        uint32_t block_starts[kChunkBlocks + 1];
    };
    Lane lanes[kLanes];

    Walker(const Frame& frame, const Scan& scan, const Codebook& codebook)
        : frame_(frame), scan_(scan), codebook_(codebook), chunk_mcus_(kChunkBlocks / frame.blocks_per_mcu()) {}

    void walk(Stretch* stretches, size_t count) {
        waiting_ = stretches;
        end_ = stretches + count;
        run_lanes(*this);
    }

    bool start(Lane& lane) {
        while (waiting_ != end_) {
            lane.stretch = waiting_++;
            if (start_chunk(lane)) return true;
        }
        return false;
    }

    template <int Live>
    FEEDLINE_INLINE int advance() {
        const Codebook& book = codebook_;
        const uint8_t* const data = scan_.data();
        size_t bits[Live], cursors[Live];
#pragma GCC unroll 8
        for (int lane = 0; lane < Live; ++lane) bits[lane] = lanes[lane].bit, cursors[lane] = lanes[lane].cursor;
        for (;;) {
#pragma GCC unroll 8
            for (int lane = 0; lane < Live; ++lane) {
                size_t &bit = bits[lane], &cursor = cursors[lane];
                const uint32_t window = __builtin_bswap32(load<uint32_t>(data + bit / 8)) << bit % 8;
                const Skip& skip = book.skips[size_t(window >> (32 - kSkipBits)) + book.skip_table[cursor]];
                if (FEEDLINE_UNLIKELY(skip.length == 0)) {
#pragma GCC unroll 8
                    for (int each = 0; each < Live; ++each)
                        lanes[each].bit = bits[each], lanes[each].cursor = cursors[each];
                    return lane;
                }
                bit += skip.length;
                cursor = size_t(book.successor[cursor]) + skip.run;
                // Every symbol writes this, and the block's last symbol leaves the start of the next block.
                lanes[lane].block_starts[cursor / kCursorsPerBlock] = bit;
            }
        }
    }

    bool resume(Lane& lane) {
        if (!chunk_is_over(lane.cursor)) {
            skip_long_symbol(lane);
            return true;
        }
        record_chunk(lane);
        return start_chunk(lane);
    }

private:
    bool start_chunk(Lane& lane) const {
        const Stretch& stretch = *lane.stretch;
        if (stretch.is_over()) return false;
        const int mcus = std::min(chunk_mcus_, stretch.capacity - stretch.count);
        lane.first_block = kChunkBlocks - mcus * frame_.blocks_per_mcu();
        lane.cursor = cursor_before(lane.first_block);
        lane.block_starts[lane.first_block] = lane.bit = stretch.next.bit;
        return true;
    }

    void skip_long_symbol(Lane& lane) const {
        Symbol symbol = codebook_.read(lane.cursor, peek(scan_.data(), lane.bit));
        if (symbol.length == 0) {
            // A lane that started at a guessed position meets invalid codes even in a sound file, so the walk goes on
            // and is judged later. An invalid code in the last byte may be mere padding. If it is not, its length takes
            // the walk past the end.
            if (lane.bit + 8 <= scan_.bit_count()) lane.stretch->last_invalid_bit = lane.bit;
            symbol = {16, kEndOfBlock, 0};
        }
        lane.bit += symbol.length;
        lane.cursor = codebook_.successor[lane.cursor] + symbol.run;
        lane.block_starts[lane.cursor / kCursorsPerBlock] = lane.bit;
    }

    uint16_t dc_difference(const Lane& lane, int block) const {
        const uint64_t window = peek(scan_.data(), lane.block_starts[block]);
        const uint32_t cursor = cursor_before(block);
        Symbol symbol = codebook_.symbols[codebook_.symbol_table[cursor] + (window >> (64 - kSymbolBits))];
        if (FEEDLINE_UNLIKELY(symbol.length == 0)) symbol = codebook_.read(cursor, window);
        return symbol.value(window);
    }

    void record_chunk(const Lane& lane) const {
        Stretch& stretch = *lane.stretch;
        auto [luma, blue, red] = stretch.next.dc;
        const int luma_blocks = frame_.luma_blocks();
        for (int block = lane.first_block; block < kChunkBlocks;) {
            stretch.points[stretch.count++] = {lane.block_starts[block], {luma, blue, red}};
            for (int index = 0; index < luma_blocks; ++index) luma += dc_difference(lane, block++);
            if (frame_.component_count == 1) continue;
            blue += dc_difference(lane, block++);
            red += dc_difference(lane, block++);
        }
        stretch.next = {lane.bit, {luma, blue, red}};
    }

    const Frame& frame_;
    const Scan& scan_;
    const Codebook& codebook_;
    const int chunk_mcus_;
    Stretch *waiting_ = nullptr, *end_ = nullptr;
};

bool walk_restart_intervals(Walker& walker, const Frame& frame, const Scan& scan, SeekPoint* points) {
    const std::vector<uint32_t>& ends = scan.interval_ends();
    std::array<Stretch, 256> stretches;
    for (size_t first = 0; first < ends.size(); first += stretches.size()) {
        const size_t count = std::min(stretches.size(), ends.size() - first);
        for (size_t index = 0; index < count; ++index) {
            const size_t interval = first + index;
            const int mcu = interval * frame.restart_interval;
            stretches[index] = {{interval == 0 ? 0 : ends[interval - 1], {}},
                                ends[interval],
                                points + mcu,
                                std::min(frame.restart_interval, frame.mcu_count() - mcu)};
        }
        walker.walk(stretches.data(), count);
        for (size_t index = 0; index < count; ++index) {
            if (!stretches[index].ends_well_at(ends[first + index])) return false;
        }
    }
    return true;
}

// `known` has reached point number `joint` of `guess`, so the guess was right from there on and its points are kept.
void adopt(Stretch& known, const Stretch& guess, int joint) {
    std::array<uint16_t, 3> shift;
    for (int index = 0; index < 3; ++index) shift[index] = known.next.dc[index] - guess.points[joint].dc[index];
    const auto shifted = [&](const SeekPoint& point) {
        return SeekPoint{
            point.bit,
            {uint16_t(point.dc[0] + shift[0]), uint16_t(point.dc[1] + shift[1]), uint16_t(point.dc[2] + shift[2])}};
    };
    if (guess.last_invalid_bit >= known.next.bit) known.last_invalid_bit = guess.last_invalid_bit;
    const int end = std::min(guess.count, joint + known.capacity - known.count);
    std::transform(guess.points + joint, guess.points + end, known.points + known.count, shifted);
    known.count += end - joint;
    known.next = shifted(end < guess.count ? guess.points[end] : guess.next);
}

// Walks `known` on until it starts an MCU at the same bit as `guess` did, or has passed all of it.
void join(Walker& walker, Stretch& known, const Stretch& guess) {
    for (int joint = 0; known.count < known.capacity;) {
        while (joint < guess.count && guess.points[joint].bit < known.next.bit) ++joint;
        if (joint == guess.count || known.next.bit >= guess.limit) return;
        if (guess.points[joint].bit == known.next.bit) return adopt(known, guess, joint);
        known.limit = known.next.bit + 1;
        walker.walk(&known, 1);
    }
}

// Only the first lane knows where an MCU starts. The others start at a guessed position, which works because Huffman
// codes soon synchronise by themselves.
bool walk_with_guesses(Walker& walker, int mcus, uint32_t bits, SeekPoint* points, Buffer<SeekPoint>& scratch) {
    const int count = bits < kFewestBitsToSplit ? 1 : kLanes;
    SeekPoint* const guessed = scratch.reserve(size_t(count - 1) * mcus);
    std::array<Stretch, kLanes> stretches;
    for (int index = 0; index < count; ++index) {
        stretches[index] = {{bits / count * index, {}},
                            bits / count * (index + 1),
                            index == 0 ? points : guessed + size_t(index - 1) * mcus,
                            mcus};
    }
    walker.walk(stretches.data(), count);
    Stretch& known = stretches[0];
    for (int index = 1; index < count; ++index) join(walker, known, stretches[index]);
    known.limit = bits;
    walker.walk(&known, 1);
    return known.ends_well_at(bits);
}

}  // namespace

bool walk(const Frame& frame, const Scan& scan, Codebook& codebook, SeekPoint* points, Buffer<SeekPoint>& scratch) {
    codebook.prepare_skips();
    Walker walker(frame, scan, codebook);
    if (scan.interval_ends().size() > 1) return walk_restart_intervals(walker, frame, scan, points);
    return walk_with_guesses(walker, frame.mcu_count(), scan.bit_count(), points, scratch);
}

}  // namespace feedline::jpeg
