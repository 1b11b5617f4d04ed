#include "seek/indexer.h"

#include "seek/hash.h"

namespace feedline::seek {
namespace {

constexpr size_t kChecksumBytes = 8, kPointBytes = 10;
static_assert(offsetof(jpeg::SeekPoint, dc) + sizeof(jpeg::SeekPoint::dc) == kPointBytes);

// This keeps an entry under 3.6% of its file's size.
constexpr size_t kScanBytesPerPoint = 280;
// In a wide image, more points in a row save next to nothing.
constexpr int kMostPointsInRow = 32;

int spacing_of(const jpeg::Frame& frame, size_t scan_bytes) {
    return std::max(divide_up<int>(frame.mcu_count(), scan_bytes / kScanBytesPerPoint),
                    frame.mcus_across / kMostPointsInRow);
}

}  // namespace

bool Indexer::find(Bytes file, jpeg::Decoder& decoder, Catalogue* catalogue, Bytes offered, jpeg::SeekIndex& index) {
    found_ = {};
    const size_t scan_bytes = decoder.scan().bit_count() / 8;
    if (catalogue == nullptr || scan_bytes < kShortestIndexedScan) return decoder.walk(index);

    const int spacing = spacing_of(decoder.frame(), scan_bytes);
    const size_t count = divide_up(decoder.frame().mcu_count(), spacing), size = kChecksumBytes + count * kPointBytes;
    uint8_t* const entry = entry_.reserve(size);
    uint8_t* const packed = entry + kChecksumBytes;
    const Digest name = digest(file);
    // The checksum is seeded with the other half of the digest, so that another file's entry fails it too.
    const auto checksum = [&] { return digest({packed, count * kPointBytes}, name.check).key; };
    const auto adopt = [&](Bytes candidate) {
        if (candidate.size != size) return false;
        std::memcpy(entry, candidate.data, size);
        return load<uint64_t>(entry) == checksum();
    };
    found_ = {entry, size};

    had_entry_ = adopt(offered) || catalogue->find(name.key, std::cref(adopt));
    if (had_entry_) {
        jpeg::SeekPoint* const points = points_.reserve(count);
        for (size_t point = 0; point < count; ++point)
            std::memcpy(points + point, packed + point * kPointBytes, kPointBytes);
        index = {points, spacing};
        ++catalogue->hits;
        return true;
    }
    if (!decoder.walk(index)) return false;
    for (size_t point = 0; point < count; ++point)
        std::memcpy(packed + point * kPointBytes, index.points + point * spacing, kPointBytes);
    store(entry, checksum());
    catalogue->record(name.key, {entry, size});
    ++catalogue->misses;
    return true;
}

}  // namespace feedline::seek
