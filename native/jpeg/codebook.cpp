#include "jpeg/codebook.h"

#include "jpeg/idct.h"

namespace feedline::jpeg {

bool Codebook::prepare(const Frame& frame) {
    const auto& components = frame.components;
    const bool shared = components[1].dc_code.data == components[2].dc_code.data &&
                        components[1].ac_code.data == components[2].ac_code.data;
    for (int index = 0; index < std::min(frame.component_count, shared ? 2 : 3); ++index) {
        if (!define(2 * index, components[index].dc_code) || !define(2 * index + 1, components[index].ac_code))
            return false;
    }
    if (blocks_per_mcu_ != frame.blocks_per_mcu() || chroma_shares_codes_ != shared) {
        blocks_per_mcu_ = frame.blocks_per_mcu();
        chroma_shares_codes_ = shared;
        lay_out(frame);
    }
    return true;
}

void Codebook::prepare_skips() {
    for (int code = 0; code < kCodes; ++code) {
        if (!std::exchange(skips_are_stale_[code], false)) continue;
        codes_[code].fill_skips(skips + (code << kSkipBits));
        if (code % 2 == 1) codes_[code].fill_joined_skips(skips + ((kFirstJoined + code / 2) << kSkipBits));
    }
}

bool Codebook::define(int code, Bytes definition) {
    if (codes_[code].is(definition)) return true;
    skips_are_stale_[code] = false;
    if (!codes_[code].define(definition, code % 2 == 0)) return false;
    codes_[code].fill_symbols(symbols + (code << kSymbolBits));
#ifdef FEEDLINE_AVX512
    if (kHasAvx512) codes_[code].fill_compact(compact[code]);
#endif
    skips_are_stale_[code] = true;
    return true;
}

void Codebook::lay_out(const Frame& frame) {
    const auto dc_code = [&](int block) {
        return 2 * std::min(frame.component_of(block % blocks_per_mcu_), chroma_shares_codes_ ? 1 : 2);
    };
    for (int block = -1; block < kChunkBlocks; ++block) {
        const int first = (block + 1) * kCursorsPerBlock, filled = std::max(block, 0);
        const int ac = dc_code(filled) + 1, next = block + 1 < kChunkBlocks ? dc_code(block + 1) : kStop;
        for (int k = 0; k < 63; ++k) {
            symbol_table[first + k] = ac << kSymbolBits;
            skip_table[first + k] = (k + kLongestJoinedRun < 63 ? kFirstJoined + ac / 2 : ac) << kSkipBits;
            successor[first + k] = first + k + 1;
            destination[first + k] = 64 * filled + kPlaceOfCoefficient[k];
        }
        // A run that overshoots lands on the last coefficient, as it does in Pillow. An end of block writes zero there.
        for (int k = 63; k < kCursorsPerBlock; ++k) {
            symbol_table[first + k] = next << kSymbolBits;
            skip_table[first + k] = next << kSkipBits;
            successor[first + k] = first + kCursorsPerBlock;
            destination[first + k] = 64 * filled + kPlaceOfCoefficient[63];
        }
    }
}

}  // namespace feedline::jpeg
