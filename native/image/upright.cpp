#include "image/upright.h"

#include "image/mirror.h"
#include "transpose.h"

namespace feedline {
namespace {

constexpr int kTile = 16;

// Column `first + y` of `source` becomes row y of `target`, whose rows have room for a multiple of kTile.
void columns_to_rows(const Planes source, int first, const Planes target) {
    uint8_t square[kTile * kTile] = {};
    for (int channel = 0; channel < target.channels; ++channel) {
        for (int top = 0; top < target.height; top += kTile) {
            for (int left = 0; left < target.width; left += kTile) {
                for (int x = 0; x < std::min(kTile, target.width - left); ++x)
                    std::memcpy(square + kTile * x, source.row(channel, left + x) + first + top, kTile);
                transpose(square);
                for (int y = 0; y < std::min(kTile, target.height - top); ++y)
                    std::memcpy(target.row(channel, top + y) + left, square + kTile * y, kTile);
            }
        }
    }
}

}  // namespace

Orientation::Orientation(int number)
    : mirrors_x(number == 2 || number == 3 || number == 7 || number == 8),
      mirrors_y(number == 3 || number == 4 || number == 6 || number == 7),
      transposes(number >= 5) {}

Size Orientation::upright_size(Size stored) const {
    return transposes ? Size{stored.height, stored.width} : stored;
}

Box Orientation::stored_box(Box upright, Size stored) const {
    Box box = transposes ? Box{upright.y, upright.x} : upright;
    if (mirrors_x) box.x.first = stored.width - box.x.end();
    if (mirrors_y) box.y.first = stored.height - box.y.end();
    return box;
}

Planes UprightSource::rows(Span span, Buffer<uint8_t>& buffer) {
    if (!orientation_.transposes && !orientation_.mirrors_x) return stored_.rows(span);
    const int width = orientation_.transposes ? stored_.height : stored_.width;
    const Planes target = Planes::in(buffer, stored_.channels, {width, span.count}, kTile);
    if (!orientation_.transposes) {
        dispatch<mirror_rows>(stored_.rows(span), target);
    } else if (orientation_.mirrors_x) {
        columns_to_rows(stored_, stored_.width - span.end(), target.upside_down());
    } else {
        columns_to_rows(stored_, span.first, target);
    }
    return target;
}

}  // namespace feedline
