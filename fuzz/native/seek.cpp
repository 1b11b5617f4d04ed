// Damaged and forged seek indexes. The input is laid, by exclusive or, over the sound pack, fresh or merged, of one of
// the JPEGs in the folder $FUZZ_PHOTOS. The result is read, and is also merged and read again. Damage must not change a
// pixel; a forgery, whose checksums are right, must touch no wrong memory.
#include <sys/mman.h>

#include <filesystem>
#include <set>

#include "choices.h"
#include "file.h"
#include "seek/hash.h"
#include "seek/merger.h"

using namespace feedline;
using namespace feedline::fuzz;

namespace {

// Where things lie in a pack with one entry: see docs/internals/index-formats.md.
constexpr size_t kCount = 8, kDirectoryChecksum = 16, kDirectory = 24, kListingBytes = 16, kEntry = 40, kPoints = 48;
enum Flag {
    kVectorised = 1,
    kMendDirectory = 2,
    kForgeEntry = 4,
    kOfferEntry = 8,
    kCutShort = 16,
    kMerged = 32,
    kLongDirectory = 64
};

struct Photo {
    std::vector<uint8_t> file, fresh, merged;
};

Bytes view(const std::vector<uint8_t>& bytes) {
    return {bytes.data(), bytes.size()};
}

struct ScratchFile {
    const int descriptor = memfd_create("pack", 0);
    const std::string path = "/proc/self/fd/" + std::to_string(descriptor);

    explicit ScratchFile(Bytes contents = {}) {
        expect(contents.size == 0 || pwrite(descriptor, contents.data, contents.size, 0) >= 0, "a write works");
    }
    ~ScratchFile() { close(descriptor); }
};

std::vector<uint8_t> merge(const std::vector<std::string>& paths) {
    const ScratchFile output;
    for (seek::Merger merger(paths, output.descriptor); merger.advance();) continue;
    const File file(output.path);
    std::vector<uint8_t> merged(file.size());
    expect(file.read(0, merged.size(), merged.data()), "a read works");
    return merged;
}

// A directory that is too long to be read as a whole has no checksum to pass. This one repeats the input.
void search_long_directory(Bytes mask, uint64_t key) {
    constexpr size_t kListings = seek::kMostListingsRead + 1, kSize = kDirectory + kListings * kListingBytes;
    std::vector<uint8_t> pack(kSize);
    for (size_t at = kDirectory; mask.size != 0 && at + mask.size <= kSize; at += mask.size)
        std::memcpy(&pack[at], mask.data, mask.size);
    store(pack.data(), seek::Header{seek::kMerged.magic, kListings, seek::merged_checksum(kListings, kSize)});
    const ScratchFile file(view(pack));
    seek::Catalogue catalogue;
    expect(catalogue.add_pack(file.path) == seek::PackState::kLoaded, "a long directory is accepted unread");
    for (const uint64_t each : {key, load<uint64_t>(&pack[kDirectory])})
        catalogue.find(each, [](Bytes) { return false; });
    if (key % 16 == 0) expect(merge({file.path}).size() <= 2 * kSize, "a merge stays within its input's size");
}

std::vector<Photo> read_photos() {
    const char* const folder = std::getenv("FUZZ_PHOTOS");
    expect(folder != nullptr, "FUZZ_PHOTOS names a folder of JPEGs");
    std::vector<Photo> photos;
    for (const auto& path : std::set<std::filesystem::path>(std::filesystem::directory_iterator(folder), {})) {
        const Bytes file = Workspace::of_this_thread().read(path).value();
        seek::Catalogue catalogue;
        expect(Workspace::of_this_thread().seek_entry(file, catalogue).size > 0, "each photo gets an index");
        const std::vector<uint8_t> fresh = catalogue.pack_pending(SIZE_MAX);
        photos.push_back({{file.data, file.data + file.size}, fresh, merge({ScratchFile(view(fresh)).path})});
    }
    return photos;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    static const std::vector<Photo> photos = read_photos();
    if (size < Choices::kBytes) return 0;
    const auto choices = load<Choices>(data);
    const Bytes mask = Bytes{data, size}.after(Choices::kBytes);
    const Photo& photo = photos[(choices.key >> 24) % photos.size()];
    const Bytes file = view(photo.file);

    if (choices.flags & kLongDirectory) search_long_directory(mask, choices.key);
    std::vector<uint8_t> pack = choices.flags & kMerged ? photo.merged : photo.fresh;
    pack.resize(std::max(pack.size(), mask.size));
    for (size_t index = 0; index < mask.size; ++index) pack[index] ^= mask[index];
    const Bytes entry = view(pack).first(photo.fresh.size()).after(kEntry);
    if (choices.flags & kForgeEntry)
        store(&pack[kEntry], seek::digest(entry.after(kPoints - kEntry), seek::digest(file).check).key);
    if (choices.flags & kMendDirectory) {
        const uint64_t count = load<uint64_t>(&pack[kCount]);
        const Bytes directory = view(pack).after(kDirectory).first(count * kListingBytes);
        store(&pack[kDirectoryChecksum],
              choices.flags & kMerged ? seek::merged_checksum(count, pack.size()) : seek::digest(directory).key);
    }

    avx2_enabled = has_avx2() && choices.flags & kVectorised;
    Workspace& workspace = Workspace::of_this_thread();
    const ScratchFile damaged(view(pack).first(choices.flags & kCutShort ? mask.size : pack.size()));
    const ScratchFile other(view(photos[0].fresh)), merged(view(merge({other.path, damaged.path})));
    const Pixels right = choices.render(workspace, file, nullptr);
    for (const ScratchFile* const each : {&damaged, &merged}) {
        seek::Catalogue catalogue;
        const seek::PackState state = catalogue.add_pack(each->path);
        expect(each == &damaged || state == seek::PackState::kLoaded, "a merge writes a sound pack");
        if (choices.key & 1) catalogue.packs->preload(file);
        const Pixels pixels =
            choices.render(workspace, file, &catalogue, choices.flags & kOfferEntry ? entry : Bytes{});
        if (!(choices.flags & kForgeEntry)) expect(pixels == right, "a damaged index changes no pixel");
    }
    return 0;
}
