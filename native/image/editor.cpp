#include "image/editor.h"

#include "image/mirror.h"
#include "image/pad.h"

namespace feedline {
namespace {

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
            if (x.changes() || y.changes())
                image = resizer_.resize(image.origin ? edited : source, x, y, resize->height_first, spare());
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

}  // namespace feedline
