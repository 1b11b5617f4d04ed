// Converts between float and the floating types of a batch, rounding to nearest with ties to even as torch does.
#pragma once

#include <cmath>

#include "buffer.h"
#include "cpu.h"

namespace feedline::augment {

enum class Dtype { kFloat16, kBFloat16, kFloat32, kFloat64 };

// The conversions have no branches, so that loops over them are vectorised.
struct Float16 {
    uint16_t bits;

    Float16() = default;
    FEEDLINE_INLINE explicit Float16(float value) {
        const uint32_t all = load<uint32_t>(&value), size = all & 0x7FFFFFFF;
        // Adding a half leaves just the bits that a subnormal number has.
        const float raised = std::abs(value) + 0.5f;
        const uint32_t subnormal = load<uint32_t>(&raised) - 0x3F000000, is_small = -(size < 113u << 23);
        const uint32_t normal = std::min((size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13, 0x7C00u);
        const uint32_t not_a_number = size > 0x7F800000 ? 0x200 : 0;
        bits = uint16_t((all >> 16 & 0x8000) | (subnormal & is_small) | (normal & ~is_small) | not_a_number);
    }

    FEEDLINE_INLINE explicit operator float() const {
        const uint32_t size = bits & 0x7FFF, raised = 0x3F000000 + size, is_small = -(size < 0x400);
        const float subnormal = load<float>(&raised) - 0.5f;
        const uint32_t normal = (size << 13) + (size >= 0x7C00 ? 224u << 23 : 112u << 23);
        const uint32_t all =
            uint32_t(bits & 0x8000) << 16 | (load<uint32_t>(&subnormal) & is_small) | (normal & ~is_small);
        return load<float>(&all);
    }
};

struct BFloat16 {
    uint16_t bits;

    BFloat16() = default;
    // Arithmetic on these numbers gives no NaN with any of the low 16 bits set, so a NaN stays one.
    FEEDLINE_INLINE explicit BFloat16(float value) {
        const uint32_t all = load<uint32_t>(&value);
        bits = uint16_t((all + 0x7FFF + (all >> 16 & 1)) >> 16);
    }

    FEEDLINE_INLINE explicit operator float() const {
        const uint32_t all = uint32_t(bits) << 16;
        return load<float>(&all);
    }
};

// Calls `visit` with a value of the type that `dtype` names.
template <class Visit>
auto with_type(Dtype dtype, Visit visit) {
    if (dtype == Dtype::kFloat16) return visit(Float16{});
    if (dtype == Dtype::kBFloat16) return visit(BFloat16{});
    return dtype == Dtype::kFloat32 ? visit(float{}) : visit(double{});
}

inline size_t item_size(Dtype dtype) {
    return with_type(dtype, [](auto item) { return sizeof item; });
}

}  // namespace feedline::augment
