// Draws the same numbers as feedline/sampling/keys.py.
#pragma once

#include <cmath>
#include <cstdint>

namespace feedline {

constexpr double kPi = 3.141592653589793;

// Returns output number `counter` of the splitmix64 generator seeded with `key`.
inline uint64_t word(uint64_t key, uint64_t counter) {
    uint64_t z = key + 0x9E3779B97F4A7C15 * (counter + 1);
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
    return z ^ (z >> 31);
}

// C++ may evaluate operands in any order, so no expression may hold two draws.
class Draws {
public:
    Draws(uint64_t key, uint64_t stream) : key_(key), counter_(stream << 32) {}

    double uniform(double low = 0.0, double high = 1.0) {
        return low + (high - low) * (double(word(key_, counter_++) >> 11) * 0x1p-53);
    }

    template <class Whole>
    Whole below(Whole count) {
        return Whole(uniform() * count);
    }

    double normal() {
        const double radius = std::sqrt(-2 * std::log(1 - uniform()));
        return radius * std::cos(2 * kPi * uniform());
    }

    double either_sign(double value) { return below(2) ? -value : value; }

private:
    uint64_t key_, counter_;
};

}  // namespace feedline
