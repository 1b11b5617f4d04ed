// Any bytes as a JPEG: no wrong memory, and the same answer walked or indexed, vectorised or portable.
#include "choices.h"
#include "image/output.h"

using namespace feedline;
using namespace feedline::fuzz;

namespace {

// Edits that decode only what they need must equal the same edits of the whole image, on the other instruction set.
void compare_edits(const Choices& choices, Workspace& workspace, Bytes file, seek::Catalogue& catalogue) {
    const std::optional<CheckedJpeg> checked = workspace.check(file, &catalogue, kMostPixels);
    if (!checked) return;
    const Geometry edits = choices.edits(checked->size);
    const Pixels view = pixels_of(workspace.from_checked(*checked, edits));
    avx2_enabled = has_avx2() && !use_avx2();
    if (choices.flags & 2) workspace.check(file.first(file.size / 2), nullptr, kMostPixels);
    Pixels whole = pixels_of(workspace.from_checked(*checked, {}));
    if (whole.empty()) return;
    const auto [width, height] = checked->size;
    const Planes planes{
        whole.data(), checked->channels, width, height, width, checked->channels > 1 ? width * height : 0};
    expect(view == pixels_of(workspace.from_planes(planes, edits)), "a view equals the edited whole");
    Pixels rgbx(size_t(4) * width * height);
    write_rgbx(planes, rgbx.data());
    const Interleaved pixels{checked->channels > 1 ? rgbx.data() : whole.data(), checked->size,
                             checked->channels > 1 ? 4 : 1};
    expect(view == pixels_of(workspace.from_pixels(pixels, edits, 0)), "the layout of pixels changes no edit");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    if (size < Choices::kBytes) return 0;
    const auto choices = load<Choices>(data);
    const Bytes file = Bytes{data, size}.after(Choices::kBytes);
    // The thread's own, as in use: what an earlier file left in it must not matter.
    Workspace& workspace = Workspace::of_this_thread();
    seek::Catalogue catalogue;

    const bool avx512 = !(choices.flags & 4);
    set_vectorised(choices.flags & 1, avx512);
    const Pixels walked = choices.render(workspace, file, &catalogue);
    if (walked.empty() && catalogue.misses == 0) return 0;
    set_vectorised(!(choices.flags & 1), avx512);
    const Pixels again = choices.render(workspace, file, &catalogue);
    expect(catalogue.hits == catalogue.misses, "a recorded entry is found");
    expect(again == walked, "neither the index nor the instruction set changes the result");
    compare_edits(choices, workspace, file, catalogue);
    return 0;
}
