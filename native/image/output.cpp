#include "image/output.h"

#include "avx2.h"

#ifdef FEEDLINE_NEON
#include <arm_neon.h>
#endif

namespace feedline {
namespace {

template <class T>
void look_up(const uint8_t* __restrict pixels, size_t count, const T* __restrict table, T* __restrict target) {
#pragma GCC unroll 8
    for (size_t x = 0; x < count; ++x) target[x] = table[pixels[x]];
}

#ifdef FEEDLINE_AVX2
// This avoids the gather instruction, which is several times slower with current microcode.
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

// Returns the number of pixels done. With `bypass_cache`, `target` must be aligned to 32 bytes.
FEEDLINE_AVX2 size_t normalise_avx2(const uint8_t* pixels, size_t count, Normalisation by, uint32_t* target,
                                    bool bypass_cache) {
    size_t x = 0;
#pragma GCC unroll 2
    for (; x + 8 <= count; x += 8) {
        const __m256 eight = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(pixels + x)));
        const __m256i values = _mm256_castps_si256((eight * by.high + eight * by.low - by.mean) / by.deviation);
        if (bypass_cache) {
            _mm256_stream_si256(reinterpret_cast<__m256i*>(target + x), values);
        } else {
            store_256(target + x, values);
        }
    }
    return x;
}

// Looks up 64 pixels at a time, one byte of their values after another. Returns the number of pixels done.
FEEDLINE_AVX512 size_t look_up_avx512(const uint8_t* pixels, size_t count, const uint8_t* planar, uint32_t* target,
                                      bool bypass_cache) {
    // Unpacking keeps to 16-byte lanes, so groups of four pixels are dealt to the lanes first.
    const __m512i dealing = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    __m512i table[16];
    for (int part = 0; part < 16; ++part) table[part] = _mm512_loadu_si512(planar + 64 * part);
    size_t x = 0;
    for (; x + 64 <= count; x += 64) {
        const __m512i index = _mm512_maskz_permutexvar_epi32(0xFFFF, dealing, _mm512_loadu_si512(pixels + x));
        const __mmask64 is_bright = _mm512_movepi8_mask(index);
        __m512i bytes[4];
        for (int byte = 0; byte < 4; ++byte) {
            const __m512i* const parts = table + 4 * byte;
            bytes[byte] = _mm512_mask_blend_epi8(is_bright, _mm512_permutex2var_epi8(parts[0], index, parts[1]),
                                                 _mm512_permutex2var_epi8(parts[2], index, parts[3]));
        }
        const __m512i low[] = {_mm512_unpacklo_epi8(bytes[0], bytes[1]), _mm512_unpackhi_epi8(bytes[0], bytes[1])};
        const __m512i high[] = {_mm512_unpacklo_epi8(bytes[2], bytes[3]), _mm512_unpackhi_epi8(bytes[2], bytes[3])};
        for (int quarter = 0; quarter < 4; ++quarter) {
            const __m512i values = quarter % 2 ? _mm512_unpackhi_epi16(low[quarter / 2], high[quarter / 2])
                                               : _mm512_unpacklo_epi16(low[quarter / 2], high[quarter / 2]);
            if (bypass_cache) {
                _mm512_stream_si512(reinterpret_cast<__m512i*>(target + x) + quarter, values);
            } else {
                _mm512_storeu_si512(target + x + 16 * quarter, values);
            }
        }
    }
    return x;
}
#endif

#ifdef FEEDLINE_NEON
// Looks up 16 pixels at a time, one byte of their values after another, in tables that stay in registers. Returns the
// number of pixels done.
size_t look_up_in_registers(const uint8_t* pixels, size_t count, const uint8_t* planar, uint16_t* target) {
    constexpr size_t kStrip = 1024;
    count -= count % 16;
    for (size_t start = 0; start < count; start += kStrip) {
        const size_t length = std::min(kStrip, count - start);
        uint8_t bytes[2][kStrip];
        for (size_t byte = 0; byte < 2; ++byte) {
            const uint8_t* const table = planar + 256 * byte;
            const uint8x16x4_t first = vld1q_u8_x4(table), second = vld1q_u8_x4(table + 64);
            const uint8x16x4_t third = vld1q_u8_x4(table + 128), fourth = vld1q_u8_x4(table + 192);
            for (size_t x = 0; x < length; x += 16) {
                const uint8x16_t index = vld1q_u8(pixels + start + x);
                vst1q_u8(bytes[byte] + x, vqtbl4q_u8(first, index) | vqtbl4q_u8(second, index - 64) |
                                              vqtbl4q_u8(third, index - 128) | vqtbl4q_u8(fourth, index - 192));
            }
        }
        auto* const items = reinterpret_cast<uint8_t*>(target + start);
        for (size_t x = 0; x < length; x += 16)
            vst2q_u8(items + 2 * x, (uint8x16x2_t{{vld1q_u8(bytes[0] + x), vld1q_u8(bytes[1] + x)}}));
    }
    return count;
}

// Four bytes would take more lookups in registers than loads from the table. This needs one load for eight pixels, and
// one store for four.
size_t look_up_neon(const uint8_t* pixels, size_t count, const uint32_t* __restrict table,
                    uint32_t* __restrict target) {
    count -= count % 16;
#pragma GCC unroll 2
    for (size_t x = 0; x < count; x += 8) {
        const uint64_t eight = load<uint64_t>(pixels + x);
        const auto pair = [&](int first) {
            return uint32x2_t{table[eight >> 8 * first & 255], table[eight >> 8 * (first + 1) & 255]};
        };
        vst1q_u32(target + x, vcombine_u32(pair(0), pair(2)));
        vst1q_u32(target + x + 4, vcombine_u32(pair(4), pair(6)));
    }
    return count;
}
#endif

template <class T>
void write_plane(const uint8_t* pixels, size_t count, const Table& tables, int channel, T* target,
                 [[maybe_unused]] bool bypass_cache) {
    const T* const table = reinterpret_cast<const T*>(tables.bytes.data()) + 256 * channel;
    [[maybe_unused]] const uint8_t* const planar = tables.planar.data() + 256 * sizeof(T) * channel;
#ifdef FEEDLINE_AVX2
    if constexpr (sizeof(T) == 4) {
        if (use_avx2()) {
            const size_t offset = bypass_cache ? reinterpret_cast<uintptr_t>(target) % 64 : 0;
            size_t done = 0;
            if (use_avx512() && offset == 0) {
                done = look_up_avx512(pixels, count, planar, target, bypass_cache);
            } else if (tables.normalisations[channel] && offset % 32 == 0) {
                done = normalise_avx2(pixels, count, *tables.normalisations[channel], target, bypass_cache);
            }
            return look_up_avx2(pixels + done, count - done, table, target + done, bypass_cache);
        }
    }
#endif
    size_t done = 0;
#ifdef FEEDLINE_NEON
    if constexpr (sizeof(T) == 2) done = use_neon() ? look_up_in_registers(pixels, count, planar, target) : 0;
    if constexpr (sizeof(T) == 4) done = use_neon() ? look_up_neon(pixels, count, table, target) : 0;
#endif
    look_up(pixels + done, count - done, table, target + done);
}

FEEDLINE_INLINE void interleave(const uint8_t* __restrict red, const uint8_t* __restrict green,
                                const uint8_t* __restrict blue, size_t count, uint8_t* __restrict target) {
    for (size_t x = 0; x < count; ++x)
        target[3 * x] = red[x], target[3 * x + 1] = green[x], target[3 * x + 2] = blue[x];
}

FEEDLINE_INLINE void interleave_rgbx(const uint8_t* __restrict red, const uint8_t* __restrict green,
                                     const uint8_t* __restrict blue, size_t count, uint8_t* __restrict target) {
    for (size_t x = 0; x < count; ++x)
        store<uint32_t>(target + 4 * x, red[x] | green[x] << 8 | blue[x] << 16 | 0xFFu << 24);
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
    // Contiguous rows are written as one long row.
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
                write_plane(image.row(channel, y), count, table, channel, next, target.bypass_cache);
            }
        }
    }
}

}  // namespace

Table::Table(Bytes items, size_t item_size)
    : bytes(items.data, items.data + items.size), item_size(item_size), planar(items.size) {
    for (size_t start = 0; start < items.size; start += 256 * item_size) {
        for (size_t byte = 0; byte < item_size; ++byte) {
            uint8_t* __restrict const to = planar.data() + start + 256 * byte;
            for (size_t item = 0; item < 256; ++item) to[item] = items[start + item * item_size + byte];
        }
    }
}

void Table::find_normalisations() {
    constexpr size_t kRow = 256 * sizeof(float);
    if (item_size != sizeof(float)) return;
    for (size_t channel = 0; channel < std::min(bytes.size() / kRow, normalisations.size()); ++channel)
        normalisations[channel] = Normalisation::of(bytes.data() + kRow * channel);
}

void write_rgbx(const Planes& image, uint8_t* target) {
    for (int y = 0; y < image.height; ++y, target += 4 * size_t(image.width))
        dispatch<interleave_rgbx>(image.row(0, y), image.row(1, y), image.row(2, y), size_t(image.width), target);
}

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
