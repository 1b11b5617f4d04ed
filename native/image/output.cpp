#include "image/output.h"

#include "avx2.h"

namespace feedline {
namespace {

template <class T>
void look_up(const uint8_t* __restrict pixels, size_t count, const T* __restrict table, T* __restrict target) {
#pragma GCC unroll 8
    for (size_t x = 0; x < count; ++x) target[x] = table[pixels[x]];
}

#ifdef FEEDLINE_AVX2
// No gather instruction: with current microcode it is several times slower than this.
FEEDLINE_AVX2 void look_up_avx2(const uint8_t* pixels, size_t count, const uint32_t* table, uint32_t* target,
                                bool bypass_cache) {
    size_t x = 0;
    for (; x < count && reinterpret_cast<uintptr_t>(target + x) % 16 != 0; ++x) target[x] = table[pixels[x]];
#pragma GCC unroll 4
    for (; x + 4 <= count; x += 4) {
        const uint32_t four = load<uint32_t>(pixels + x);
        const __m128i values =
            _mm_setr_epi32(table[four & 255], table[four >> 8 & 255], table[four >> 16 & 255], table[four >> 24]);
        if (bypass_cache) {
            _mm_stream_si128(reinterpret_cast<__m128i*>(target + x), values);
        } else {
            _mm_store_si128(reinterpret_cast<__m128i*>(target + x), values);
        }
    }
    for (; x < count; ++x) target[x] = table[pixels[x]];
}
#endif

template <class T>
void write_plane(const uint8_t* pixels, size_t count, const T* table, T* target, [[maybe_unused]] bool bypass_cache) {
#ifdef FEEDLINE_AVX2
    if constexpr (sizeof(T) == 4) {
        if (use_avx2()) return look_up_avx2(pixels, count, table, target, bypass_cache);
    }
#endif
    look_up(pixels, count, table, target);
}

FEEDLINE_INLINE void interleave(const uint8_t* __restrict red, const uint8_t* __restrict green,
                                const uint8_t* __restrict blue, size_t count, uint8_t* __restrict target) {
    for (size_t x = 0; x < count; ++x)
        target[3 * x] = red[x], target[3 * x + 1] = green[x], target[3 * x + 2] = blue[x];
}

template <class T>
void write_interleaved(const Planes& image, int y, size_t count, const T* __restrict table, T* __restrict target) {
    const uint8_t *const red = image.row(0, y), *const green = image.row(1, y), *const blue = image.row(2, y);
    if constexpr (sizeof(T) == 1) {
        if (table == nullptr) return dispatch<interleave>(red, green, blue, count, target);
    }
    for (size_t x = 0; x < count; ++x) {
        target[3 * x] = table[red[x]];
        target[3 * x + 1] = table[256 + green[x]];
        target[3 * x + 2] = table[512 + blue[x]];
    }
}

template <class T>
void write_as(const Planes& image, const Table& table, const Target& target) {
    const T* const values = table.bytes.empty() ? nullptr : reinterpret_cast<const T*>(table.bytes.data());
    // Rows that follow one another count as one.
    const int rows_at_once = image.row_stride == image.width ? image.height : 1;
    const size_t count = size_t(image.width) * rows_at_once;
    T* next = static_cast<T*>(target.data);
    if (target.channels_last && target.channels == 3) {
        for (int y = 0; y < image.height; y += rows_at_once, next += 3 * count)
            write_interleaved(image, y, count, values, next);
        return;
    }
    for (int channel = 0; channel < target.channels; ++channel) {
        for (int y = 0; y < image.height; y += rows_at_once, next += count) {
            if (values == nullptr) {
                std::memcpy(next, image.row(channel, y), count);
            } else {
                write_plane(image.row(channel, y), count, values + 256 * channel, next, target.bypass_cache);
            }
        }
    }
}

}  // namespace

void write_sample(const Planes& image, const Table& table, const Target& target) {
    switch (table.item_size) {
        case 1:
            write_as<uint8_t>(image, table, target);
            break;
        case 2:
            write_as<uint16_t>(image, table, target);
            break;
        case 4:
            write_as<uint32_t>(image, table, target);
            break;
        default:
            write_as<uint64_t>(image, table, target);
    }
#ifdef FEEDLINE_AVX2
    // Stores that bypass the cache are not ordered with the one that says that the sample is done.
    if (target.bypass_cache) _mm_sfence();
#endif
}

}  // namespace feedline
