#include "jpeg/markers.h"

#include <numeric>

#include "avx512.h"

namespace feedline::jpeg {
namespace {

using namespace std::string_view_literals;

enum Marker : uint8_t {
    kBaselineFrame = 0xC0,
    kExtendedFrame = 0xC1,
    kHuffmanTables = 0xC4,
    kFirstRestart = 0xD0,
    kEndOfImage = 0xD9,
    kStartOfScan = 0xDA,
    kQuantisationTables = 0xDB,
    kRestartInterval = 0xDD,
    kJfif = 0xE0,
    kMetadata = 0xE1,
    kColourProfile = 0xE2,
    kPhotoshop = 0xED,
    kAdobe = 0xEE,
    kLastApplication = 0xEF,
    kComment = 0xFE,
};

constexpr int kLongestJpegSide = 65500;  // Pillow's decoder refuses a longer side.

int read_16(Bytes bytes, size_t offset) {
    return bytes[offset] << 8 | bytes[offset + 1];
}

// Pillow refuses a file whose list of Photoshop resources stops between a resource's number and its name.
bool photoshop_resources_are_readable(Bytes segment) {
    for (size_t offset = 14; segment.after(offset).starts_with("8BIM");) {
        offset += 6;
        if (offset >= segment.size) return offset > segment.size;
        offset = round_up<size_t>(offset + 1 + segment[offset], 2);
        if (offset + 4 > segment.size) break;
        offset = round_up<size_t>(offset + 4 + __builtin_bswap32(load<uint32_t>(segment.data + offset)), 2);
    }
    return true;
}

class HeaderReader {
public:
    explicit HeaderReader(Frame& frame) : frame_(frame) {}

    bool read(Bytes file) {
        if (file.size > kLargestFile || !has_signature(file)) return false;
        for (Bytes rest = file.after(2); rest.size >= 4 && rest[0] == 0xFF;) {
            const uint8_t marker = rest[1];
            const size_t length = read_16(rest, 2);
            if (length < 2 || length + 2 > rest.size) return false;
            const Bytes segment = rest.after(4).first(length - 2);
            rest = rest.after(length + 2);
            if (marker == kStartOfScan) {
                frame_.rest = rest;
                return read_scan_header(segment);
            }
            if (!read_segment(marker, segment)) return false;
        }
        return false;
    }

private:
    bool read_segment(uint8_t marker, Bytes segment) {
        switch (marker) {
            case kBaselineFrame:
            case kExtendedFrame:
                return read_frame_header(segment);
            case kHuffmanTables:
                return read_huffman_tables(segment);
            case kQuantisationTables:
                return read_quantisation_tables(segment);
            case kRestartInterval:
                if (segment.size != 2) return false;
                frame_.restart_interval = read_16(segment, 0);
                return true;
            case kJfif:
                if (!segment.starts_with("JFIF")) return true;
                has_jfif_ = true;
                return segment.size >= 14 && segment[4] == 0;
            case kMetadata:
                note_metadata(segment);
                return true;
            case kAdobe:
                if (!segment.starts_with("Adobe")) return true;
                if (segment.size < 12) return false;
                adobe_transform_ = segment[11];
                return true;
            case kColourProfile:
                return !segment.starts_with("ICC_PROFILE\0"sv) || segment.size >= 14;
            case kPhotoshop:
                return !segment.starts_with("Photoshop 3.0\0"sv) || photoshop_resources_are_readable(segment);
            default:
                return marker == kComment || (marker > kJfif && marker <= kLastApplication);
        }
    }

    void note_metadata(Bytes segment) {
        Metadata& metadata = frame_.metadata;
        if (segment.starts_with("Exif\0\0"sv)) {
            metadata.exif = segment.after(6);
            ++metadata.exif_count;
        } else {
            const std::string_view text(reinterpret_cast<const char*>(segment.data), segment.size);
            metadata.xmp_has_orientation |= text.find("tiff:Orientation") != text.npos;
        }
    }

    bool read_frame_header(Bytes segment) {
        if (frame_.component_count != 0 || segment.size < 6 || segment[0] != 8) return false;
        const int height = read_16(segment, 1), width = read_16(segment, 3), count = segment[5];
        if (std::min(width, height) < 1 || std::max(width, height) > kLongestJpegSide) return false;
        if ((count != 1 && count != 3) || segment.size != 6 + 3 * size_t(count)) return false;
        for (int index = 0; index < count; ++index) {
            names_[index] = segment[6 + 3 * index];
            quantisation_slots_[index] = segment[8 + 3 * index];
        }
        const int sampling = segment[7], across = sampling >> 4, down = sampling & 15;
        if (count == 1) {
            // A lone component is coded block by block, whatever its sampling says.
            if (std::min(across, down) < 1 || std::max(across, down) > 4) return false;
        } else {
            if (sampling != 0x11 && sampling != 0x21 && sampling != 0x22) return false;
            if (segment[10] != 0x11 || segment[13] != 0x11) return false;
            if (names_[0] == names_[1] || names_[0] == names_[2] || names_[1] == names_[2]) return false;
            frame_.luma_across = across;
            frame_.luma_down = down;
        }
        frame_.size = {width, height};
        frame_.component_count = count;
        frame_.mcus_across = divide_up(width, 8 * frame_.luma_across);
        frame_.mcus_down = divide_up(height, 8 * frame_.luma_down);
        return true;
    }

    bool read_huffman_tables(Bytes segment) {
        while (segment.size != 0) {
            if (segment.size < 17) return false;
            const int kind = segment[0] >> 4, slot = segment[0] & 15;
            const size_t symbols = std::accumulate(segment.data + 1, segment.data + 17, 0);
            if (kind > 1 || slot > 3 || symbols > 256 || segment.size < 17 + symbols) return false;
            (kind == 0 ? dc_codes_ : ac_codes_)[slot] = segment.after(1).first(16 + symbols);
            segment = segment.after(17 + symbols);
        }
        return true;
    }

    bool read_quantisation_tables(Bytes segment) {
        while (segment.size != 0) {
            const int wide = segment[0] >> 4, slot = segment[0] & 15;
            const size_t size = wide ? 128 : 64;
            if (wide > 1 || slot > 3 || segment.size < 1 + size) return false;
            quantisations_[slot] = segment.after(1).first(size);
            segment = segment.after(1 + size);
        }
        return true;
    }

    bool read_scan_header(Bytes segment) {
        const int count = frame_.component_count;
        if (count == 0 || segment.size != 4 + 2 * size_t(count) || segment[0] != count) return false;
        const bool has_all_coefficients = segment.after(1 + 2 * count).starts_with("\0\x3F\0"sv);
        if (!has_all_coefficients || (count == 3 && !is_ycbcr())) return false;
        for (int index = 0; index < count; ++index) {
            if (segment[1 + 2 * index] != names_[index] || !bind_tables(index, segment[2 + 2 * index])) return false;
        }
        if (frame_.restart_interval == 0) frame_.restart_interval = frame_.mcu_count();
        // A block takes two bits at least, so a size that the file cannot fill is refused before any allocation.
        return size_t(frame_.mcu_count()) * frame_.blocks_per_mcu() <= 4 * frame_.rest.size;
    }

    bool is_ycbcr() const {
        if (has_jfif_) return true;
        if (adobe_transform_ >= 0) return adobe_transform_ == 1;
        return names_ != std::array<uint8_t, 3>{'R', 'G', 'B'};
    }

    bool bind_tables(int index, uint8_t code_slots) {
        const int dc_slot = code_slots >> 4, ac_slot = code_slots & 15;
        if (dc_slot > 3 || ac_slot > 3 || quantisation_slots_[index] > 3) return false;
        Component& component = frame_.components[index];
        component.dc_code = dc_codes_[dc_slot];
        component.ac_code = ac_codes_[ac_slot];
        const Bytes steps = quantisations_[quantisation_slots_[index]];
        if (component.dc_code.size == 0 || component.ac_code.size == 0 || steps.size == 0) return false;
        for (int k = 0; k < 64; ++k) {
            const int step = steps.size == 64 ? steps[k] : read_16(steps, 2 * k);
            if (step > INT16_MAX) return false;
            component.quantisation[k] = step;
        }
        return true;
    }

    Frame& frame_;
    std::array<Bytes, 4> dc_codes_, ac_codes_, quantisations_;
    std::array<uint8_t, 3> names_{}, quantisation_slots_{};
    bool has_jfif_ = false;
    int adobe_transform_ = -1;
};

#ifdef FEEDLINE_AVX512
// Copies whole vectors without their stuffing bytes, and stops before one that holds a marker. Returns what is left.
FEEDLINE_AVX512 Bytes unstuff_avx512(Bytes rest, uint8_t* target, size_t& size) {
    const uint8_t* next = rest.data;
    uint8_t* end = target + size;
    uint64_t starts_with_stuffing = 0;
    for (size_t left = (rest.size - 1) / 64; left > 0; --left, next += 64) {
        const __m512i bytes = load_512(next), following = load_512(next + 1);
        const uint64_t escapes = _mm512_cmpeq_epi8_mask(bytes, _mm512_set1_epi8(-1));
        if (_mm512_mask_test_epi8_mask(escapes, following, following) != 0) break;
        const uint64_t kept = ~(escapes << 1 | starts_with_stuffing);
        _mm512_storeu_si512(end, _mm512_maskz_compress_epi8(kept, bytes));
        end += __builtin_popcountll(kept);
        starts_with_stuffing = escapes >> 63;
    }
    size = end - target;
    return rest.after(next - rest.data + starts_with_stuffing);
}
#endif

}  // namespace

bool read_frame(Bytes file, Frame& frame) {
    frame = {};
    return HeaderReader(frame).read(file);
}

bool Scan::read(const Frame& frame) {
    const size_t intervals = divide_up(frame.mcu_count(), frame.restart_interval);
    uint8_t* const target = bytes_.reserve(frame.rest.size + kPadding);
    size_t size = 0;
    interval_ends_.clear();
    for (Bytes rest = frame.rest; rest.size >= 2;) {
#ifdef FEEDLINE_AVX512
        if (use_avx512()) rest = unstuff_avx512(rest, target, size);
        if (rest.size < 2) break;
#endif
        const auto* escape = static_cast<const uint8_t*>(std::memchr(rest.data, 0xFF, rest.size - 1));
        if (escape == nullptr) break;
        const size_t plain = escape - rest.data;
        const uint8_t marker = escape[1];
        std::memcpy(target + size, rest.data, plain);
        size += plain;
        rest = rest.after(plain + 2);
        if (marker == 0) {
            target[size++] = 0xFF;
            continue;
        }
        interval_ends_.push_back(size * 8);
        if (interval_ends_.size() == intervals) {
            std::memset(target + size, 0, kPadding);
            return marker == kEndOfImage;
        }
        if (marker != kFirstRestart + (interval_ends_.size() - 1) % 8) break;
    }
    return false;
}

}  // namespace feedline::jpeg
