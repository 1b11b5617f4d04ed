#include "colour/blend.h"

#include "avx2.h"
#include "colour/runs.h"

namespace feedline::colour {
namespace {

// Pillow rounds the product and the sum to float32 one after the other, and then truncates.
void blend_portably(const uint8_t* first, const uint8_t* second, float factor, int count, uint8_t* __restrict out) {
    for (int x = 0; x < count; ++x) {
        const float level = float(first[x]) + factor * float(second[x] - first[x]);
        out[x] = std::clamp(int(level), 0, 255);
    }
}

#ifdef FEEDLINE_AVX2
FEEDLINE_AVX2_INLINE __m256i blend_eight(const uint8_t* first, const uint8_t* second, __m256 factor) {
    const __m256 from = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(first)));
    const __m256 to = _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(second)));
    return _mm256_cvttps_epi32(_mm256_add_ps(from, _mm256_mul_ps(factor, _mm256_sub_ps(to, from))));
}

// Returns how many pixels it has done. Packing clamps for free, which compilers do not see.
FEEDLINE_AVX2 int blend_with_avx2(const uint8_t* first, const uint8_t* second, float factor, int count, uint8_t* out) {
    const __m256 factors = _mm256_set1_ps(factor);
    const __m256i in_order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    int x = 0;
    for (; x + 32 <= count; x += 32) {
        __m256i parts[4];
        for (int part = 0; part < 4; ++part)
            parts[part] = blend_eight(first + x + 8 * part, second + x + 8 * part, factors);
        const __m256i levels =
            _mm256_packus_epi16(_mm256_packs_epi32(parts[0], parts[1]), _mm256_packs_epi32(parts[2], parts[3]));
        store_256(out + x, _mm256_permutevar8x32_epi32(levels, in_order));
    }
    return x;
}
#endif

void blend_run(const uint8_t* first, const uint8_t* second, float factor, int count, uint8_t* out) {
    int done = 0;
#ifdef FEEDLINE_AVX2
    if (use_avx2()) done = blend_with_avx2(first, second, factor, count, out);
#endif
    blend_portably(first + done, second + done, factor, count - done, out + done);
}

void blend_from_level(uint8_t level, const Planes& source, float factor, const Planes& target) {
    uint8_t flat[kLongestRun];
    std::memset(flat, level, sizeof flat);
    for (int channel = 0; channel < source.channels; ++channel) {
        for_each_run({source, target}, [&](Run run) {
            blend_run(flat, run.in(source, channel), factor, run.count, run.in(target, channel));
        });
    }
}

// Pillow's weights are 19595, 38470 and 7471 out of 65536. Taking their two bytes apart keeps each sum within 16 bits.
FEEDLINE_INLINE void weigh_to_grey(const Planes& source, Run run, uint8_t* __restrict out) {
    const uint8_t *const red = run.in(source, 0), *const green = run.in(source, 1), *const blue = run.in(source, 2);
    for (int x = 0; x < run.count; ++x) {
        const uint16_t high = 76 * red[x] + 150 * green[x] + 29 * blue[x];
        const uint16_t low = 139 * red[x] + 70 * green[x] + 47 * blue[x];
        out[x] = uint16_t(high + (low >> 8) + 128) >> 8;
    }
}

void grey_run(const Planes& source, Run run, uint8_t* out) {
    if (source.channels == 1) {
        std::memcpy(out, run.in(source, 0), run.count);
    } else {
        dispatch<weigh_to_grey>(source, run, out);
    }
}

FEEDLINE_INLINE uint32_t sum_of_levels(const uint8_t* levels, int count) {
    uint32_t sum = 0;
    for (int x = 0; x < count; ++x) sum += levels[x];
    return sum;
}

uint8_t mean_grey(const Planes& source) {
    uint64_t sum = 0;
    for_each_run({source}, [&](Run run) {
        uint8_t grey[kLongestRun];
        grey_run(source, run, grey);
        sum += dispatch<sum_of_levels>(grey, run.count);
    });
    return uint8_t(double(sum) / (double(source.width) * source.height) + 0.5);
}

}  // namespace

void blend(const Planes& first, const Planes& second, float factor, const Planes& target) {
    for (int channel = 0; channel < first.channels; ++channel) {
        for_each_run({first, second, target}, [&](Run run) {
            blend_run(run.in(first, channel), run.in(second, channel), factor, run.count, run.in(target, channel));
        });
    }
}

void adjust_brightness(const Planes& source, float factor, const Planes& target) {
    blend_from_level(0, source, factor, target);
}

void adjust_contrast(const Planes& source, float factor, const Planes& target) {
    blend_from_level(mean_grey(source), source, factor, target);
}

void adjust_saturation(const Planes& source, float factor, const Planes& target) {
    for_each_run({source, target}, [&](Run run) {
        uint8_t grey[kLongestRun];
        grey_run(source, run, grey);
        for (int channel = 0; channel < source.channels; ++channel)
            blend_run(grey, run.in(source, channel), factor, run.count, run.in(target, channel));
    });
}

void to_grey(const Planes& source, const Planes& target) {
    for_each_run({source, target}, [&](Run run) { grey_run(source, run, run.in(target, 0)); });
}

}  // namespace feedline::colour
