// Any bytes as a JPEG: no wrong memory, and the same answer walked or indexed, vectorised or portable.
#include "choices.h"

using namespace feedline;
using namespace feedline::fuzz;

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    if (size < Choices::kBytes) return 0;
    const auto choices = load<Choices>(data);
    const Bytes file = Bytes{data, size}.after(Choices::kBytes);
    // The thread's own, as in use: what an earlier file left in it must not matter.
    Workspace& workspace = Workspace::of_this_thread();
    seek::Catalogue catalogue;

    avx2_enabled = has_avx2() && choices.flags & 1;
    const Pixels walked = choices.render(workspace, file, &catalogue);
    if (walked.empty() && catalogue.misses == 0) return 0;
    avx2_enabled = has_avx2() && !(choices.flags & 1);
    const Pixels again = choices.render(workspace, file, &catalogue);
    expect(catalogue.hits == catalogue.misses, "a recorded entry is found");
    expect(again == walked, "neither the index nor the instruction set changes the result");
    return 0;
}
