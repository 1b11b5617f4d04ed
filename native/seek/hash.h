// Hashes every byte quickly. The hash names index entries on disk, so a change needs a new version of the format.
#pragma once

#include "buffer.h"

namespace feedline::seek {

// A digest guards against accidents. It is not cryptographic.
struct Digest {
    uint64_t key, check;
};

Digest digest(Bytes bytes, uint64_t seed = 0);

}  // namespace feedline::seek
