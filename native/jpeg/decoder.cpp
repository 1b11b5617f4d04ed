#include "jpeg/decoder.h"

#include "jpeg/colour.h"
#include "jpeg/walk.h"

namespace feedline::jpeg {
namespace {

// Pillow does not interpolate the chroma of images this narrow.
constexpr int kWidestUninterpolated = 4;
// The chroma planes have this many spare columns on either side, for the samples repeated beyond the image's edge.
constexpr int kMargin = 8;

// Returns the MCUs that `pixels` depend on, along an axis of `length` pixels on which chroma is subsampled by `factor`.
Span mcus_of(Span pixels, int length, int factor) {
    const int reach = factor - 1;
    const int first = std::max(pixels.first - reach, 0) / (8 * factor);
    return {first, divide_up(std::min(pixels.end() + reach, length), 8 * factor) - first};
}

}  // namespace

bool Decoder::walk(SeekIndex& index) {
    index = {points_.reserve(frame_.mcu_count()), 1};
    return jpeg::walk(frame_, scan_, codebook_, points_.data(), guessed_points_);
}

bool Decoder::decode(SeekIndex index, Box box) {
    box_ = box;
    const Box mcus{mcus_of(box.x, frame_.size.width, frame_.luma_across),
                   mcus_of(box.y, frame_.size.height, frame_.luma_down)};
    const int width = 8 * mcus.x.count, height = 8 * mcus.y.count;
    samples_ = {mcus, Planes::in(luma_, 1, {width * frame_.luma_across, height * frame_.luma_down}), {}};
    if (frame_.component_count == 3) {
        samples_.chroma = Planes::in(chroma_, 2, {width + 2 * kMargin, height});
        samples_.chroma.origin += kMargin;
        samples_.chroma.width = width;
    }
    Segments segments(frame_, scan_, index, box, samples_);
    read(segments);
    if (segments.failed()) return false;
    if (frame_.luma_across == 2) repeat_chroma_edges();
    return true;
}

void Decoder::read(Segments& segments) {
#ifdef FEEDLINE_AVX512
    if (use_avx512() && read_segments_avx512(frame_, scan_, codebook_, segments, coefficients_)) return;
#endif
    read_segments(scan_, codebook_, segments);
}

void Decoder::repeat_chroma_edges() {
    const Planes& chroma = samples_.chroma;
    const int end = std::min(divide_up(frame_.size.width, 2) - 8 * samples_.mcus.x.first, chroma.width);
    for (int plane = 0; plane < 2; ++plane) {
        for (int y = 0; y < chroma.height; ++y) {
            uint8_t* const row = chroma.row(plane, y);
            row[-1] = row[0];
            row[end] = row[end - 1];
        }
    }
}

// Returns a chroma value for each pixel of the box in row `y` of the image.
const uint8_t* Decoder::chroma_row(int plane, int y, uint8_t* scratch) const {
    const auto row = [&](int number) {
        return samples_.chroma.row(plane, number - 8 * samples_.mcus.y.first) +
               (box_.x.first / frame_.luma_across - 8 * samples_.mcus.x.first);
    };
    ChromaRows rows{row(y / frame_.luma_down), nullptr};
    if (frame_.luma_across == 1) return rows.nearer;
    const int skipped = box_.x.first % 2, count = divide_up(skipped + box_.x.count, 2);
    if (frame_.size.width <= kWidestUninterpolated) {
        for (int x = 0; x < 2 * count; ++x) scratch[x] = rows.nearer[x / 2];
    } else {
        if (frame_.luma_down == 2)
            rows.farther = row(std::clamp(y / 2 + (y % 2 ? 1 : -1), 0, (frame_.size.height - 1) / 2));
        upsample(rows, count, scratch);
    }
    return scratch + skipped;
}

Planes Decoder::rows(Span span, Buffer<uint8_t>& buffer) {
    const int top = box_.y.first + span.first, width = box_.x.count;
    Planes luma = samples_.luma.rows({top - 8 * frame_.luma_down * samples_.mcus.y.first, span.count});
    luma.origin += box_.x.first - 8 * frame_.luma_across * samples_.mcus.x.first;
    luma.width = width;
    if (frame_.component_count == 1) return luma;
    const Planes rgb = Planes::in(buffer, 3, {width, span.count}, 64);
    const Planes scratch = Planes::in(upsampled_, 2, {width + 1, 1}, 64);
    for (int y = 0; y < span.count; ++y) {
        to_rgb(luma.row(0, y), chroma_row(0, top + y, scratch.row(0, 0)), chroma_row(1, top + y, scratch.row(1, 0)),
               width, rgb.row(0, y), rgb.row(1, y), rgb.row(2, y));
    }
    return rgb;
}

}  // namespace feedline::jpeg
