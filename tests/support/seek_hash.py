"""The hash of native/seek/hash.cpp, written again so that checksums can be forged."""

import struct


def digest(data, seed=0):
    constants = [0x6A09E667F3BCC908, 0xBB67AE8584CAA73B, 0x3C6EF372FE94F82B, 0xA54FF53A5F1D36F1]
    others = [0x510E527FADE682D1, 0x9B05688C2B3E6C1F, 0x1F83D9ABFB41BD6B, 0x5BE0CD19137E2179]

    def mix(first, second):
        high, low = divmod(first * second, 2**64)
        return ((high ^ low) + (first ^ second)) % 2**64

    lanes = [mix(seed ^ constant, other) for constant, other in zip(constants, others, strict=True)]
    for number, (first, second) in enumerate(struct.iter_unpack("<QQ", data + bytes(64 - len(data) % 64))):
        lanes[number % 4] = mix(first ^ constants[number % 4], second ^ lanes[number % 4])
    key, check = len(data), 2**64 - 1 - len(data)
    for lane, constant, other in zip(lanes, constants, others, strict=True):
        key, check = mix(key ^ constant, lane ^ other), mix(check ^ other, lane ^ constant)
    return key, check
