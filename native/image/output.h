// Writes finished pixels into the batch, through a table that normalises and casts them.
#pragma once

#include <array>
#include <vector>

#include "image/normalisation.h"
#include "image/planes.h"

namespace feedline {

// Holds each channel's bits to write for each of the 256 pixel values. An empty table leaves pixels as they are.
struct Table {
    std::vector<uint8_t> bytes;
    size_t item_size = 1;
    // This is the same table split by byte: each channel has its 256 first bytes, then its 256 second bytes, and so on.
    std::vector<uint8_t> planar;
    std::array<std::optional<Normalisation>, 3> normalisations;

    Table() = default;
    Table(Bytes items, size_t item_size);

    // This takes a few microseconds, so it is for a table that serves many samples.
    void find_normalisations();

    bool suits(int channels) const { return bytes.empty() || bytes.size() == channels * 256 * item_size; }
};

// Says where one sample of a batch goes.
struct Target {
    void* data;  // This must be aligned for the table's items.
    int channels;
    bool channels_last;
    bool bypass_cache;  // This is set for a batch that is too large to stay in the CPU's cache anyway.
};

// Neither function reads past the end of a row, so the image may lie in any memory.
void write_sample(const Planes& image, const Table& table, const Target& target);
// Writes four bytes for each pixel, as Pillow keeps an RGB image.
void write_rgbx(const Planes& image, uint8_t* target);

}  // namespace feedline
