#include "workspace.h"

#include "file.h"
#include "jpeg/orientation.h"
#include "stopwatch.h"

namespace feedline {
namespace {

// A larger file is worth a second system call to see that it is a JPEG before it is read.
constexpr size_t kLargestReadUnseen = 1 << 20;

// Counts the time that a source takes as decoding, since the decoder converts colours only as the editor asks for rows.
class TimedSource final : public Source {
public:
    TimedSource(Source& source, double& seconds) : source_(source), seconds_(seconds) {}

    int channels() const override { return source_.channels(); }
    Planes rows(Span span, Buffer<uint8_t>& buffer) override {
        const Stopwatch stopwatch(seconds_);
        return source_.rows(span, buffer);
    }

private:
    Source& source_;
    double& seconds_;
};

}  // namespace

Workspace& Workspace::of_this_thread() {
    thread_local const auto workspace = std::make_unique<Workspace>();
    return *workspace;
}

std::optional<Bytes> Workspace::read(const std::string& path) {
    const Stopwatch stopwatch(costs_.read_seconds);
    const File file(path);
    if (file.size() == 0 || file.size() > jpeg::kLargestFile) return {};
    if (uint8_t start[2]; file.size() > kLargestReadUnseen) {
        if (!file.read(0, sizeof start, start) || !jpeg::has_signature({start, sizeof start})) return {};
    }
    if (!file.read(0, file.size(), file_.reserve(file.size()))) return {};
    return Bytes{file_.data(), file.size()};
}

std::optional<Planes> Workspace::from_jpeg(Bytes file, const Geometry& geometry, uint64_t key, DecodeOptions options) {
    const std::optional<Orientation> orientation = decode(file, geometry, key, options);
    if (!orientation) return {};
    TimedSource stored(decoder_, costs_.decode_seconds);
    if (!orientation->changes()) return editor_.apply(stored, 3);
    const Box box = orientation->stored_box(editor_.source_box(), decoder_.frame().size);
    UprightSource upright(stored.rows({0, box.y.count}, stored_), *orientation);
    return editor_.apply(upright, 3);
}

std::optional<Orientation> Workspace::decode(Bytes file, const Geometry& geometry, uint64_t key,
                                             DecodeOptions options) {
    const Stopwatch stopwatch(costs_.decode_seconds);
    if (file.size > jpeg::kLargestFile || !decoder_.open(file)) return {};
    const Size size = decoder_.frame().size;
    const std::optional<int> number = options.exif ? jpeg::orientation_of(decoder_.frame().metadata) : 1;
    if (!number || uint64_t(size.width) * size.height > options.most_pixels) return {};
    const Orientation orientation(*number);
    if (!editor_.plan(geometry, orientation.upright_size(size), key)) return {};
    jpeg::SeekIndex index;
    if (!decoder_.read_scan() || !indexer_.find(file, decoder_, options.catalogue, options.seek_entry, index))
        return {};
    if (indexer_.entry().size != 0) ++(indexer_.had_entry() ? costs_.index_hits : costs_.index_misses);
    if (!decoder_.decode(index, orientation.stored_box(editor_.source_box(), size))) return {};
    return orientation;
}

Bytes Workspace::seek_entry(Bytes file, seek::Catalogue& catalogue) {
    if (file.size > jpeg::kLargestFile || !decoder_.open(file) || !decoder_.read_scan()) return {};
    jpeg::SeekIndex index;
    return indexer_.find(file, decoder_, &catalogue, {}, index) ? indexer_.entry() : Bytes{};
}

std::optional<Planes> Workspace::from_pixels(const uint8_t* pixels, Size size, int channels, const Geometry& geometry,
                                             uint64_t key) {
    if (!editor_.plan(geometry, size, key)) return {};
    InterleavedSource source(pixels, size.width, channels, editor_.source_box());
    return editor_.apply(source, channels);
}

}  // namespace feedline
