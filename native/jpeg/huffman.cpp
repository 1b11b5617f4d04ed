#include "jpeg/huffman.h"

namespace feedline::jpeg {
namespace {

// Sets every entry of a table of 2^index_bits whose index starts with the `length` bits of `prefix`.
template <class Entry>
void fill_prefix(Entry* table, int index_bits, int prefix, int length, Entry entry) {
    const int count = 1 << (index_bits - length);
    // The entry is stored as an integer, because compilers can store many of those at a time.
    const auto packed = load<std::conditional_t<sizeof entry == 4, uint32_t, uint16_t>>(&entry);
    for (int index = 0; index < count; ++index) store(table + prefix * count + index, packed);
}

// Writes `first` joined with each of `rests`, or `first` alone where the joint run would be too long.
void join(Skip first, const Skip* __restrict rests, int count, Skip* __restrict target) {
    const auto alone = load<uint16_t>(&first);
    for (int index = 0; index < count; ++index) {
        const auto rest = load<uint16_t>(rests + index);
        const uint16_t both = alone + rest + 0x100;
        const bool fits = (rest != 0) & ((both >> 8) % kEndOfBlock <= kLongestJoinedRun);
        store<uint16_t>(target + index, fits ? both : alone);
    }
}

}  // namespace

Symbol HuffmanCode::Word::symbol(bool positive) const {
    const int offset = positive ? 0 : 1 - (1 << magnitude_bits);
    return {uint8_t(length + magnitude_bits), run, uint16_t(offset - (bits << magnitude_bits))};
}

bool HuffmanCode::is(Bytes definition) const {
    return definition.size == definition_size_ &&
           std::memcmp(definition.data, definition_.data(), definition.size) == 0;
}

bool HuffmanCode::define(Bytes definition, bool is_dc) {
    definition_size_ = 0;
    word_count_ = 0;
    int bits = 0;
    for (int length = 1; length <= 16; ++length, bits *= 2) {
        offsets_[length] = word_count_ - bits;
        for (int count = definition[length - 1]; count > 0; --count) {
            const int meaning = definition[16 + word_count_], zeros = meaning >> 4, magnitude_bits = meaning & 15;
            if (is_dc && zeros != 0) return false;
            const bool ends_block = !is_dc && magnitude_bits == 0 && zeros != 15;
            words_[word_count_++] = {uint16_t(bits++), uint8_t(length), uint8_t(ends_block ? kEndOfBlock : zeros),
                                     uint8_t(magnitude_bits), magnitude_bits <= (is_dc ? 11 : 10)};
        }
        if (bits >= 1 << length) return false;  // There are too many words, or one is all ones.
        limits_[length - 1] = bits << (16 - length);
    }
    std::memcpy(definition_.data(), definition.data, definition.size);
    definition_size_ = definition.size;
    return true;
}

Symbol HuffmanCode::read(uint64_t window) const {
    const uint16_t top = window >> 48;
    uint16_t length = 1;
    // If the compiler unrolled this loop first, it would not make vector code of it.
#pragma GCC unroll 1
    for (int shorter = 0; shorter < 16; ++shorter) length += top >= limits_[shorter];
    if (length > 16) return {};
    const Word& word = words_[int(top >> (16 - length)) + offsets_[length]];
    return word.valid ? word.symbol(window << length >> 63) : Symbol{};
}

void HuffmanCode::fill_symbols(Symbol* table) const {
    std::memset(table, 0, sizeof(Symbol) << kSymbolBits);
    for (int index = 0; index < word_count_ && words_[index].length <= kSymbolBits; ++index) {
        const Word& word = words_[index];
        if (!word.valid || word.length + word.magnitude_bits > kLongestTabledSymbol) continue;
        if (word.magnitude_bits == 0) {
            fill_prefix(table, kSymbolBits, word.bits, word.length, word.symbol(true));
        } else if (word.length < kSymbolBits) {
            // Only the sign, the first of the magnitude bits, has to be in the index.
            fill_prefix(table, kSymbolBits, 2 * word.bits, word.length + 1, word.symbol(false));
            fill_prefix(table, kSymbolBits, 2 * word.bits + 1, word.length + 1, word.symbol(true));
        }
    }
}

void HuffmanCode::fill_compact(CompactTable& table) const {
    table = {};
    for (int index = 0; index < word_count_ && words_[index].length <= std::end(kCompactRanges)[-1].bits; ++index) {
        const Word& word = words_[index];
        const int length = word.length + word.magnitude_bits, first = word.bits << (16 - word.length);
        if (!word.valid || length > kLongestCompactSymbol) continue;
        for (int window = first; window < first + (1 << (16 - word.length));) {
            const CompactRange* range = std::end(kCompactRanges) - 1;
            while (window < range->start) --range;
            if (word.length > range->bits) break;
            const int entry = (window >> (16 - range->bits)) - range->offset();
            table.lengths[entry] = word.magnitude_bits << 4 | length;
            table.advances[entry] = word.run + 1;
            window += 1 << (16 - range->bits);
        }
    }
}

void HuffmanCode::fill_skips(Skip* table) const {
    std::memset(table, 0, sizeof(Skip) << kSkipBits);
    for (int index = 0; index < word_count_ && words_[index].length <= kSkipBits; ++index) {
        const Word& word = words_[index];
        const Skip skip{uint8_t(word.length + word.magnitude_bits), word.run};
        if (word.valid) fill_prefix(table, kSkipBits, word.bits, word.length, skip);
    }
}

void HuffmanCode::fill_joined_skips(Skip* table) const {
    // The table for an index of fewer bits starts at 2^bits. Each entry of a wider table is one symbol followed by an
    // entry of a narrower table.
    std::array<Skip, 1 << kSkipBits> narrower;
    for (int bits = 1; bits <= kSkipBits; ++bits) {
        Skip* const level = bits == kSkipBits ? table : &narrower[1 << bits];
        std::memset(level, 0, sizeof(Skip) << bits);
        for (int index = 0; index < word_count_ && words_[index].length <= bits; ++index) {
            const Word& word = words_[index];
            if (!word.valid) continue;
            const Skip skip{uint8_t(word.length + word.magnitude_bits), word.run};
            const int left = bits - skip.length;
            if (left <= 0 || word.run == kEndOfBlock) {
                fill_prefix(level, bits, word.bits, word.length, skip);
                continue;
            }
            Skip* const target = level + (word.bits << (bits - word.length));
            for (int magnitude = 0; magnitude < 1 << word.magnitude_bits; ++magnitude) {
                join(skip, &narrower[1 << left], 1 << left, target + (magnitude << left));
            }
        }
    }
}

}  // namespace feedline::jpeg
