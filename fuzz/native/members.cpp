// Reads a shard by any page of an index, and any bytes as tar headers. Neither may touch wrong memory.
#include <sys/mman.h>
#include <sys/stat.h>

#include "choices.h"
#include "storage/tar_members.h"

using namespace feedline;
using namespace feedline::storage;
using namespace feedline::fuzz;

namespace {

// The shard holds only zeros, and lies in memory.
Shard empty_shard() {
    constexpr size_t kSize = 1 << 16;
    const int descriptor = ::memfd_create("shard", 0);
    struct stat status;
    expect(::ftruncate(descriptor, kSize) == 0 && ::fstat(descriptor, &status) == 0, "the shard can be made");
    const int64_t changed = status.st_mtim.tv_sec * 1000000000 + status.st_mtim.tv_nsec;
    return {"/proc/self/fd/" + std::to_string(descriptor), kSize, changed, kSize - 512, 3, false};
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    static const Shard shard = empty_shard();
    for (const size_t length : {512, 1536}) plain_key(Bytes{data, size}.first(length));
    TarRun run({{1, 0}, {2}}, 1 << 15, 600);
    std::vector<PlacedMember> placed;
    size_t added = 0;
    for (PlacedMember two[2]; added < shard.samples && run.add(shard, added, {data, size}, two); ++added)
        placed.insert(placed.end(), two, two + 2);
    for (const PlacedMember& each : placed) {
        expect(
            0 <= each.headers && each.headers <= each.data && each.data <= each.stop && size_t(each.stop) <= run.size(),
            "a member lies inside the run's bytes");
    }
    Pixels bytes(run.size());
    for (size_t sample = 0; sample < added; ++sample) run.read(sample, bytes.data());
    return 0;
}
