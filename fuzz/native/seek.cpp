// Damaged and forged seek indexes. The input is laid, by exclusive or, over the sound pack of one of the JPEGs in the
// folder $FUZZ_PHOTOS. Damage must not change a pixel; a forgery, whose checksums are right, must touch no wrong
// memory.
#include <sys/mman.h>

#include <filesystem>
#include <set>

#include "choices.h"
#include "file.h"
#include "seek/hash.h"

using namespace feedline;
using namespace feedline::fuzz;

namespace {

// Where things lie in a pack with one entry: see docs/internals/index-formats.md.
constexpr size_t kCount = 8, kDirectoryChecksum = 16, kDirectory = 24, kListingBytes = 16, kEntry = 40, kPoints = 48;
enum Flag { kVectorised = 1, kMendDirectory = 2, kForgeEntry = 4, kOfferEntry = 8, kCutShort = 16 };

struct Photo {
    std::vector<uint8_t> file, pack;
};

Bytes view(const std::vector<uint8_t>& bytes) {
    return {bytes.data(), bytes.size()};
}

std::vector<Photo> read_photos() {
    const char* const folder = std::getenv("FUZZ_PHOTOS");
    expect(folder != nullptr, "FUZZ_PHOTOS names a folder of JPEGs");
    std::vector<Photo> photos;
    for (const auto& path : std::set<std::filesystem::path>(std::filesystem::directory_iterator(folder), {})) {
        const Bytes file = Workspace::of_this_thread().read(path).value();
        seek::Catalogue catalogue;
        expect(Workspace::of_this_thread().seek_entry(file, catalogue).size > 0, "each photo gets an index");
        photos.push_back({{file.data, file.data + file.size}, catalogue.pack_pending(SIZE_MAX)});
    }
    return photos;
}

std::string as_file(Bytes contents) {
    static const int descriptor = memfd_create("pack", 0);
    expect(ftruncate(descriptor, 0) == 0 && pwrite(descriptor, contents.data, contents.size, 0) >= 0, "a write works");
    return "/proc/self/fd/" + std::to_string(descriptor);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    static const std::vector<Photo> photos = read_photos();
    if (size < Choices::kBytes) return 0;
    const auto choices = load<Choices>(data);
    const Bytes mask = Bytes{data, size}.after(Choices::kBytes);
    const Photo& photo = photos[(choices.key >> 24) % photos.size()];
    const Bytes file = view(photo.file);

    std::vector<uint8_t> pack = photo.pack;
    pack.resize(std::max(pack.size(), mask.size));
    for (size_t index = 0; index < mask.size; ++index) pack[index] ^= mask[index];
    const Bytes entry = view(pack).first(photo.pack.size()).after(kEntry);
    if (choices.flags & kForgeEntry)
        store(&pack[kEntry], seek::digest(entry.after(kPoints - kEntry), seek::digest(file).check).key);
    if (choices.flags & kMendDirectory) {
        const Bytes directory = view(pack).after(kDirectory).first(load<uint64_t>(&pack[kCount]) * kListingBytes);
        store(&pack[kDirectoryChecksum], seek::digest(directory).key);
    }

    avx2_enabled = has_avx2() && choices.flags & kVectorised;
    Workspace& workspace = Workspace::of_this_thread();
    seek::Catalogue catalogue;
    catalogue.add_pack(as_file(view(pack).first(choices.flags & kCutShort ? mask.size : pack.size())));
    const Pixels pixels = choices.render(workspace, file, &catalogue, choices.flags & kOfferEntry ? entry : Bytes{});
    if (!(choices.flags & kForgeEntry))
        expect(pixels == choices.render(workspace, file, nullptr), "a damaged index changes no pixel");
    return 0;
}
