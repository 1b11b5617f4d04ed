#include "workspace.h"

#include <atomic>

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
    if (!open(file)) return {};
    const Size size = decoder_.frame().size;
    const std::optional<int> number = options.exif ? jpeg::orientation_of(decoder_.frame().metadata) : 1;
    if (!number || uint64_t(size.width) * size.height > options.most_pixels) return {};
    const Orientation orientation(*number);
    if (!editor_.plan(geometry, orientation.upright_size(size), key)) return {};
    jpeg::SeekIndex index;
    if (!find_index(file, options, index)) return {};
    if (!decoder_.decode(index, orientation.stored_box(editor_.source_box(), size))) return {};
    return orientation;
}

bool Workspace::open(Bytes file) {
    serial_in_decoder_ = 0;
    return file.size <= jpeg::kLargestFile && decoder_.open(file);
}

bool Workspace::find_index(Bytes file, const DecodeOptions& options, jpeg::SeekIndex& index) {
    if (!decoder_.read_scan() || !indexer_.find(file, decoder_, options.catalogue, options.seek_entry, index))
        return false;
    if (indexer_.entry().size != 0) ++(indexer_.had_entry() ? costs_.index_hits : costs_.index_misses);
    return true;
}

Bytes Workspace::seek_entry(Bytes file, seek::Catalogue& catalogue) {
    if (!open(file) || !decoder_.read_scan()) return {};
    jpeg::SeekIndex index;
    return indexer_.find(file, decoder_, &catalogue, {}, index) ? indexer_.entry() : Bytes{};
}

std::optional<Planes> Workspace::from_pixels(const Interleaved& pixels, const Geometry& geometry, uint64_t key) {
    if (!editor_.plan(geometry, pixels.size, key)) return {};
    InterleavedSource source(pixels, editor_.source_box());
    return editor_.apply(source, pixels.channels());
}

std::optional<CheckedJpeg> Workspace::check(Bytes file, seek::Catalogue* catalogue, uint64_t most_pixels) {
    static std::atomic<uint64_t> last_serial{0};
    const Stopwatch stopwatch(costs_.decode_seconds);
    if (!open(file)) return {};
    const jpeg::Frame& frame = decoder_.frame();
    if (uint64_t(frame.size.width) * frame.size.height > most_pixels) return {};
    jpeg::SeekIndex index;
    if (!find_index(file, {catalogue, most_pixels}, index)) return {};
    std::vector<jpeg::SeekPoint> points(index.points, index.points + divide_up(frame.mcu_count(), index.spacing));
    serial_in_decoder_ = ++last_serial;
    return CheckedJpeg{file, frame.size, frame.component_count, std::move(points), index.spacing, serial_in_decoder_};
}

std::optional<Planes> Workspace::from_checked(const CheckedJpeg& checked, const Geometry& geometry) {
    if (!editor_.plan(geometry, checked.size, 0)) return {};
    {
        const Stopwatch stopwatch(costs_.decode_seconds);
        // Reading the scan again is cheap next to the memory that a copy in each open file would take.
        if (serial_in_decoder_ != checked.serial && !(open(checked.file) && decoder_.read_scan())) return {};
        serial_in_decoder_ = checked.serial;
        if (!decoder_.decode({checked.points.data(), checked.spacing}, editor_.source_box())) return {};
    }
    TimedSource source(decoder_, costs_.decode_seconds);
    return editor_.apply(source, checked.channels);
}

std::optional<Planes> Workspace::from_planes(const Planes& planes, const Geometry& geometry) {
    if (!editor_.plan(geometry, {planes.width, planes.height}, 0)) return {};
    BorrowedSource source(planes, editor_.source_box());
    return editor_.apply(source, planes.channels);
}

}  // namespace feedline
