// Gives NumPy arrays memory that earlier ones have left. The allocator would hand blocks of an image's size back to the
// system, and each new image would then fault its pages in. The GIL guards everything here, and must be held.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "image/planes.h"

namespace feedline {

// Holds uninitialised, contiguous planes until they become an array.
class RecycledPlanes {
public:
    RecycledPlanes(int channels, Size size) {
        const size_t plane = size_t(size.width) * size.height;
        std::unique_ptr<Block> block = take(plane * channels);
        planes_ = {block->memory.data(), channels, size.width, size.height, size.width, ptrdiff_t(plane)};
        owner_ = nanobind::capsule(block.get(), [](void* left) noexcept { keep(static_cast<Block*>(left)); });
        block.release();
    }

    const Planes& planes() const { return planes_; }

    nanobind::object array() const { return shaped(planes_.channels, planes_.height, planes_.width); }
    // This suits a caller that has written interleaved pixels from the origin on.
    nanobind::object interleaved_array() const { return shaped(planes_.height, planes_.width, planes_.channels); }

private:
    nanobind::object shaped(size_t outer, size_t middle, size_t inner) const {
        return nanobind::cast(
            nanobind::ndarray<nanobind::numpy, uint8_t>(planes_.origin, {outer, middle, inner}, owner_));
    }

#ifdef __SANITIZE_ADDRESS__
    // Recycling would hide a use after free.
    static constexpr size_t kMostBytes = 0;
#else
    static constexpr size_t kMostBytes = 32 << 20;
#endif
    static constexpr size_t kMostBlocks = 32;

    struct Block {
        Buffer<uint8_t> memory;
        size_t size;
    };

    // The oldest block comes first. This has no destructor, because arrays may outlive static objects.
    static inline Block* spare_[kMostBlocks];
    static inline size_t spare_count_ = 0, spare_bytes_ = 0;

    static std::unique_ptr<Block> remove(size_t index) noexcept {
        std::unique_ptr<Block> block(spare_[index]);
        std::copy(spare_ + index + 1, spare_ + spare_count_, spare_ + index);
        --spare_count_;
        spare_bytes_ -= block->size;
        return block;
    }

    // The newest block that suits is the likeliest to be in the cache.
    static std::unique_ptr<Block> take(size_t size) {
        for (size_t index = spare_count_; index-- > 0;) {
            if (size <= spare_[index]->size && spare_[index]->size <= 2 * size) return remove(index);
        }
        auto block = std::make_unique<Block>();
        block->memory.reserve(block->size = size);
        return block;
    }

    static void keep(Block* block) noexcept {
        if (block->size > kMostBytes) return delete block;
        while (spare_count_ == kMostBlocks || spare_bytes_ + block->size > kMostBytes) remove(0);
        spare_[spare_count_++] = block;
        spare_bytes_ += block->size;
    }

    Planes planes_;
    nanobind::capsule owner_;
};

}  // namespace feedline
