#include "seek/hash.h"

namespace feedline::seek {
namespace {

constexpr int kLanes = 4;
constexpr size_t kStride = 16 * kLanes;

// These are the fractional parts of the square roots of the first primes.
constexpr uint64_t kConstants[2 * kLanes] = {0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B,
                                             0xA54FF53A5F1D36F1, 0x510E527FADE682D1, 0x9B05688C2B3E6C1F,
                                             0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179};

// Combines both halves of the product, and adds the factors so that a zero in one does not erase the other.
uint64_t mix(uint64_t first, uint64_t second) {
    const __uint128_t product = __uint128_t(first) * second;
    return (uint64_t(product) ^ uint64_t(product >> 64)) + (first ^ second);
}

}  // namespace

Digest digest(Bytes bytes, uint64_t seed) {
    uint64_t lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = mix(seed ^ kConstants[lane], kConstants[kLanes + lane]);
    const auto absorb = [&](const uint8_t* data) {
#pragma GCC unroll 4
        for (int lane = 0; lane < kLanes; ++lane) {
            lanes[lane] = mix(load<uint64_t>(data + 16 * lane) ^ kConstants[lane],
                              load<uint64_t>(data + 16 * lane + 8) ^ lanes[lane]);
        }
    };
    const size_t whole = bytes.size / kStride * kStride;
    for (size_t offset = 0; offset < whole; offset += kStride) absorb(bytes.data + offset);
    uint8_t tail[kStride] = {};
    std::copy(bytes.data + whole, bytes.data + bytes.size, tail);
    absorb(tail);

    Digest result{bytes.size, ~bytes.size};
    for (int lane = 0; lane < kLanes; ++lane) {
        result.key = mix(result.key ^ kConstants[lane], lanes[lane] ^ kConstants[kLanes + lane]);
        result.check = mix(result.check ^ kConstants[kLanes + lane], lanes[lane] ^ kConstants[lane]);
    }
    return result;
}

}  // namespace feedline::seek
