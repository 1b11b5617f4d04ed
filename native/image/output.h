// Writes finished pixels into the batch, through a table that normalises and casts them.
#pragma once

#include <vector>

#include "image/planes.h"

namespace feedline {

// For each channel, the bits to write for each of the 256 pixel values. Without any, pixels are written as they are.
struct Table {
    std::vector<uint8_t> bytes;
    size_t item_size = 1;
    std::vector<uint8_t> planar;  // the same, as each channel's 256 first bytes, 256 second bytes and so on

    Table() = default;
    Table(Bytes items, size_t item_size);

    bool suits(int channels) const { return bytes.empty() || bytes.size() == channels * 256 * item_size; }
};

// One sample of a batch.
struct Target {
    void* data;  // aligned for the table's items
    int channels;
    bool channels_last;
    bool bypass_cache;  // for a batch too large to stay there anyway
};

void write_sample(const Planes& image, const Table& table, const Target& target);

}  // namespace feedline
