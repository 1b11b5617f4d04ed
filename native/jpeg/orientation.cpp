#include "jpeg/orientation.h"

namespace feedline::jpeg {
namespace {

using namespace std::string_view_literals;

constexpr uint32_t kOrientationTag = 0x0112, kShort = 3;
constexpr size_t kEntryBytes = 12;
constexpr std::array<size_t, 14> kBytesOfType{0, 1, 1, 2, 4, 8, 1, 1, 2, 4, 8, 4, 8, 4};
constexpr int kAbsent = -1;

// EXIF data is a small TIFF file. Returns the orientation tag's value, or kAbsent without that tag, or nothing if the
// first directory may be damaged.
std::optional<int> read_tag(Bytes tiff) {
    const bool big_endian = tiff.starts_with("MM\0*"sv);
    if (tiff.size < 8 || !(big_endian || tiff.starts_with("II*\0"sv))) return {};
    const auto number = [&](size_t offset, int bytes) {
        size_t value = 0;
        for (int each = 0; each < bytes; ++each)
            value = value << 8 | tiff[offset + (big_endian ? each : bytes - 1 - each)];
        return value;
    };
    const size_t first = number(4, 4) + 2;
    if (first > tiff.size) return {};
    const size_t end = first + kEntryBytes * number(first - 2, 2);
    if (end > tiff.size) return {};

    int value = kAbsent;
    for (size_t entry = first; entry < end; entry += kEntryBytes) {
        const size_t type = number(entry + 2, 2), count = number(entry + 4, 4);
        if (number(entry, 2) == kOrientationTag) {
            if (value != kAbsent || type != kShort || count != 1) return {};
            value = number(entry + 8, 2);
        } else if (value == kAbsent) {
            // Pillow may give up at an entry whose data it cannot read.
            if (type >= kBytesOfType.size()) return {};
            const size_t bytes = count * kBytesOfType[type];
            if (bytes > 4 && number(entry + 8, 4) + bytes > tiff.size) return {};
        }
    }
    return value;
}

}  // namespace

std::optional<int> orientation_of(const Metadata& metadata) {
    if (metadata.exif_count > 1) return {};
    const std::optional<int> value = metadata.exif_count == 0 ? kAbsent : read_tag(metadata.exif);
    if (!value || (*value == kAbsent && metadata.xmp_has_orientation)) return {};
    return 1 <= *value && *value <= 8 ? *value : 1;
}

}  // namespace feedline::jpeg
