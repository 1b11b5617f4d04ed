#include "image/editor.h"

#include "image/mirror.h"
#include "image/pad.h"

namespace feedline {
namespace {

class PlanesSource final : public Source {
public:
    explicit PlanesSource(const Planes& planes) : planes_(planes) {}

    int channels() const override { return planes_.channels; }
    Planes rows(Span span, Buffer<uint8_t>&) override { return planes_.rows(span); }

private:
    Planes planes_;
};

Axis across(const Resize& resize, Size from, Box wanted) {
    return {from.width, resize.size.width, resize.filter, wanted.x};
}

Axis down(const Resize& resize, Size from, Box wanted) {
    return {from.height, resize.size.height, resize.filter, wanted.y};
}

// Returns the part of an image of `size` that the `wanted` part of the edited one depends on.
Box support(const Edit& edit, Size size, Box wanted) {
    if (const auto* pad = std::get_if<Pad>(&edit)) return pad_support(*pad, size, wanted);
    if (const auto* resize = std::get_if<Resize>(&edit)) {
        return {across(*resize, size, wanted).support(), down(*resize, size, wanted).support()};
    }
    if (const auto* crop = std::get_if<Crop>(&edit)) {
        wanted.x.first += crop->box.x.first;
        wanted.y.first += crop->box.y.first;
    } else if (std::get<Mirror>(edit).vertical) {
        wanted.y.first = size.height - wanted.y.end();
    } else {
        wanted.x.first = size.width - wanted.x.end();
    }
    return wanted;
}

FEEDLINE_INLINE void split_channels(const uint8_t* __restrict pixels, size_t count, uint8_t* __restrict red,
                                    uint8_t* __restrict green, uint8_t* __restrict blue) {
    for (size_t x = 0; x < count; ++x)
        red[x] = pixels[3 * x], green[x] = pixels[3 * x + 1], blue[x] = pixels[3 * x + 2];
}

}  // namespace

bool Editor::plan(const Geometry& geometry, Size size, uint64_t key) {
    if (!resolve(geometry, size, key, plan_)) return false;
    boxes_.resize(plan_.sizes.size());
    boxes_.back() = {{0, result_size().width}, {0, result_size().height}};
    for (size_t index = plan_.edits.size(); index-- > 0;) {
        boxes_[index] = support(plan_.edits[index], plan_.sizes[index], boxes_[index + 1]);
    }
    return true;
}

Planes Editor::apply(Source& source, int channels) {
    // Until an edit has run, the pixels are still in the source.
    Planes image;
    int turn = 0;
    const auto spare = [&]() -> Buffer<uint8_t>& { return buffers_[turn ^= 1]; };
    const auto current = [&] { return image.origin ? image : source.rows({0, source_box().y.count}, spare()); };
    // A crop has nothing left to do: what it cuts off was never computed.
    for (size_t index = 0; index < plan_.edits.size(); ++index) {
        const Edit& edit = plan_.edits[index];
        const Size size = plan_.sizes[index];
        const Box wanted = boxes_[index + 1];
        if (const auto* resize = std::get_if<Resize>(&edit)) {
            const Axis x = across(*resize, size, wanted), y = down(*resize, size, wanted);
            PlanesSource edited(image);
            if (x.changes() || y.changes()) image = resizer_.resize(image.origin ? edited : source, x, y, spare());
        } else if (const auto* pad = std::get_if<Pad>(&edit)) {
            const Planes before = current();
            image = padded(before, *pad, size, wanted, channels, spare());
        } else if (const auto* mirror = std::get_if<Mirror>(&edit)) {
            const Planes before = current();
            image = mirror->vertical ? before.upside_down() : Planes::in(spare(), before.channels, wanted.size());
            if (!mirror->vertical) dispatch<mirror_rows>(before, image);
        }
    }
    return current();
}

Planes InterleavedSource::rows(Span span, Buffer<uint8_t>& buffer) {
    const Planes target = Planes::in(buffer, channels_, {box_.x.count, span.count});
    // Rows of full width are contiguous in the source and in the target, so they are copied as one long row.
    const int rows_at_once = target.width == width_ ? span.count : 1;
    const size_t count = size_t(target.width) * rows_at_once;
    for (int y = 0; y < span.count; y += rows_at_once) {
        const uint8_t* const from =
            pixels_ + (size_t(box_.y.first + span.first + y) * width_ + box_.x.first) * channels_;
        if (channels_ == 1) {
            std::memcpy(target.row(0, y), from, count);
        } else {
            dispatch<split_channels>(from, count, target.row(0, y), target.row(1, y), target.row(2, y));
        }
    }
    return target;
}

}  // namespace feedline
