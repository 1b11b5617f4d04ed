// Chooses between portable and AVX2 code at run time. Both give the same bytes.
#pragma once

#include <atomic>
#include <utility>

#define FEEDLINE_INLINE inline __attribute__((always_inline))
#define FEEDLINE_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

// The instruction set is chosen for each function and not for each file. Otherwise the linker could pick an AVX2 copy
// of a shared inline function for every caller.
#ifdef __x86_64__
#define FEEDLINE_AVX2 __attribute__((target("avx2,bmi,bmi2")))
#define FEEDLINE_AVX512 __attribute__((target("avx512f,avx512bw,avx512vbmi")))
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

#ifdef FEEDLINE_AVX2
// Requiring VBMI leaves out the older processors that AVX-512 slows down.
inline const bool kHasAvx512 = has_avx2() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi");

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
