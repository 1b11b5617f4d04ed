// Chooses between portable and vector code at run time: AVX2 and AVX-512, or NEON. All give the same bytes.
#pragma once

#include <atomic>
#include <utility>

#define FEEDLINE_INLINE inline __attribute__((always_inline))
#define FEEDLINE_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

// The instruction set is chosen for each function and not for each file. Otherwise the linker could pick an AVX2 copy
// of a shared inline function for every caller.
#ifdef __x86_64__
#define FEEDLINE_AVX2 __attribute__((target("avx2,bmi,bmi2")))
#define FEEDLINE_AVX512 \
    __attribute__((target("avx2,bmi,bmi2,avx512f,avx512bw,avx512vl,avx512vbmi,avx512vbmi2,avx512vnni")))
#endif
#ifdef __aarch64__
#define FEEDLINE_NEON
#endif

namespace feedline {

inline bool has_avx2() {
#ifdef FEEDLINE_AVX2
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
#else
    return false;
#endif
}

inline std::atomic<bool> avx2_enabled{has_avx2()};

inline bool use_avx2() {
    return avx2_enabled.load(std::memory_order_relaxed);
}

inline std::atomic<bool> avx512_allowed{true};

#ifdef FEEDLINE_NEON
// Every 64-bit Arm processor has NEON, so only a request for the portable code clears this.
inline std::atomic<bool> neon_enabled{true};

inline bool use_neon() {
    return neon_enabled.load(std::memory_order_relaxed);
}
#endif

// Returns whether vector code is now in use. Without `avx512`, tests reach the AVX2 code on a processor that has both.
inline bool set_vectorised(bool wanted, bool avx512 = true) {
    avx512_allowed = avx512;
#ifdef FEEDLINE_NEON
    return neon_enabled = wanted;
#else
    return avx2_enabled = wanted && has_avx2();
#endif
}

#ifdef FEEDLINE_AVX2
// Requiring VBMI leaves out the older processors that AVX-512 slows down.
inline const bool kHasAvx512 = has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                               __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2") &&
                               __builtin_cpu_supports("avx512vnni");

inline bool use_avx512() {
    return kHasAvx512 && use_avx2() && avx512_allowed.load(std::memory_order_relaxed);
}

template <auto Function, class... Arguments>
FEEDLINE_AVX2 __attribute__((noinline)) auto compiled_for_avx2(Arguments&&... arguments) {
    return Function(std::forward<Arguments>(arguments)...);
}
#endif

// Calls a FEEDLINE_INLINE function of plain C++, compiled for the best instruction set at hand.
template <auto Function, class... Arguments>
auto dispatch(Arguments&&... arguments) {
#ifdef FEEDLINE_AVX2
    if (use_avx2()) return compiled_for_avx2<Function>(std::forward<Arguments>(arguments)...);
#endif
    return Function(std::forward<Arguments>(arguments)...);
}

}  // namespace feedline
