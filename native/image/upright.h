// Turns and mirrors an image as its EXIF orientation says.
#pragma once

#include "image/planes.h"

namespace feedline {

// Says which of the stored image's axes run backwards, and whether they then swap.
struct Orientation {
    bool mirrors_x, mirrors_y, transposes;

    // `number` is from 1 to 8.
    explicit Orientation(int number);

    bool changes() const { return mirrors_x || mirrors_y || transposes; }
    Size upright_size(Size stored) const;
    // Returns where a box of the upright image lies in the stored one.
    Box stored_box(Box upright, Size stored) const;
};

class UprightSource final : public Source {
public:
    // `stored` must hold the whole of stored_box().
    UprightSource(const Planes& stored, Orientation orientation)
        : stored_(orientation.mirrors_y ? stored.upside_down() : stored), orientation_(orientation) {}

    int channels() const override { return stored_.channels; }
    Planes rows(Span span, Buffer<uint8_t>& buffer) override;

private:
    Planes stored_;
    Orientation orientation_;
};

}  // namespace feedline
