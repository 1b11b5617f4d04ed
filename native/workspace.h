// Takes one sample from a file, from bytes or from pixels to its edited planes.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "image/editor.h"
#include "image/pixels.h"
#include "image/upright.h"
#include "jpeg/decoder.h"
#include "seek/indexer.h"

namespace feedline {

struct DecodeOptions {
    seek::Catalogue* catalogue;  // This may be null.
    uint64_t most_pixels;
    Bytes seek_entry{};  // This came with the file, and is not checked yet.
    bool exif = false;   // If this is set, the image is turned upright first.
};

// Describes a file whose scan is sound, so that each view of it needs no hashing and no checking.
struct CheckedJpeg {
    Bytes file;  // This must stay in place, unchanged.
    Size size;
    int channels;
    std::vector<jpeg::SeekPoint> points;
    int spacing;
    uint64_t serial;  // No other file in the process has this number, and it is never zero.
};

struct Costs {
    double read_seconds = 0, decode_seconds = 0;
    size_t index_hits = 0, index_misses = 0;
};

// Holds a thread's scratch memory. Each result is valid until the next call. An empty result declines the sample, which
// Python then gives to Pillow.
class Workspace {
public:
    static Workspace& of_this_thread();

    std::optional<Bytes> read(const std::string& path);
    std::optional<Planes> from_jpeg(Bytes file, const Geometry& geometry, uint64_t key, DecodeOptions options);
    // Finds or records the file's entry without decoding any pixel. The result is empty if the file gets no entry.
    Bytes seek_entry(Bytes file, seek::Catalogue& catalogue);
    std::optional<Planes> from_pixels(const Interleaved& pixels, const Geometry& geometry, uint64_t key);

    // The next three serve callers that make their own draws, so no step may be random. Grey images stay grey.
    std::optional<CheckedJpeg> check(Bytes file, seek::Catalogue* catalogue, uint64_t most_pixels);
    std::optional<Planes> from_checked(const CheckedJpeg& checked, const Geometry& geometry);
    // `planes` may lie in any memory, and the result may be a part of them.
    std::optional<Planes> from_planes(const Planes& planes, const Geometry& geometry);

    // Returns the costs since the last call.
    Costs take_costs() { return std::exchange(costs_, {}); }

private:
    bool open(Bytes file);
    // Reads the scan of the open file, and gets its index.
    bool find_index(Bytes file, const DecodeOptions& options, jpeg::SeekIndex& index);
    // Plans the edits, and decodes what they need.
    std::optional<Orientation> decode(Bytes file, const Geometry& geometry, uint64_t key, DecodeOptions options);

    Costs costs_;
    Buffer<uint8_t> file_, stored_;
    jpeg::Decoder decoder_;
    uint64_t serial_in_decoder_ = 0;  // This names the checked file whose scan the decoder holds, if any.
    seek::Indexer indexer_;
    Editor editor_;
};

}  // namespace feedline
