// Runs the image code without Python, so that it is quick under an emulator.
//
//   driver CODE digest FILE...    prints a digest of each file under many edits and kinds of output
//   driver CODE train FILE...     indexes the files, and then crops, flips and normalises each once
//
// CODE is portable, vector, or narrow, which is vector without AVX-512.
#include <cinttypes>
#include <cstdio>
#include <random>

#include "image/output.h"
#include "seek/hash.h"
#include "workspace.h"

using namespace feedline;

namespace {

constexpr uint64_t kMostPixels = 1 << 26;
const Geometry kTraining{RandomResizedCrop{{{224, 224}, Filter::kBilinear}, {0.08, 1}, {3. / 4, 4. / 3}, 0, false},
                         RandomFlip{false, 0.5, 1}};

Table random_table(size_t item_size) {
    std::mt19937 chance(item_size);
    std::vector<uint8_t> bytes(3 * 256 * item_size);
    for (uint8_t& byte : bytes) byte = chance();
    return item_size == 0 ? Table() : Table({bytes.data(), bytes.size()}, item_size);
}

// Returns the whole image, the training transform, and a crop and a resize with each filter.
std::vector<Geometry> geometries(Size size, std::mt19937& chance) {
    const auto up_to = [&](int most) { return 1 + int(chance() % most); };
    const auto span = [&](int length) {
        const int count = up_to(std::min(length, 200));
        return Span{up_to(length - count + 1) - 1, count};
    };
    std::vector<Geometry> all{{}, kTraining};
    for (int filter = 0; filter <= int(Filter::kLanczos); ++filter) {
        const int longest = up_to(3) == 1 ? 20 : 130;
        all.push_back({Crop{{span(size.width), span(size.height)}},
                       Resize{{up_to(longest), up_to(longest)}, Filter(filter), up_to(2) == 1}});
    }
    return all;
}

void print_digests(const char* path, uint64_t number, seek::Catalogue& catalogue) {
    static const Table tables[] = {random_table(0), random_table(1), random_table(2), random_table(4), random_table(8)};
    Workspace& workspace = Workspace::of_this_thread();
    const std::optional<Bytes> file = workspace.read(path);
    const std::optional<CheckedJpeg> checked = file ? workspace.check(*file, &catalogue, kMostPixels) : std::nullopt;
    std::printf("%s", path);
    std::mt19937 chance(number);
    for (const Geometry& geometry : checked ? geometries(checked->size, chance) : std::vector<Geometry>()) {
        const Table& table = tables[geometry.empty() ? 0 : chance() % std::size(tables)];
        const bool channels_last = chance() % 4 == 0, bypass_cache = chance() % 2 == 0;
        const std::optional<Planes> image = workspace.from_jpeg(*file, geometry, number, {&catalogue, kMostPixels});
        if (!image) {
            std::printf(" declined");
            continue;
        }
        Buffer<uint8_t> sample;
        const size_t size = table.item_size * 3 * image->width * image->height;
        write_sample(*image, table, {sample.reserve(size), 3, channels_last, bypass_cache});
        std::printf(" %016" PRIx64, seek::digest({sample.data(), size}).key);
    }
    std::printf("\n");
}

}  // namespace

// A trace of the instructions starts to count at this name.
extern "C" __attribute__((noinline)) int train(char** paths, int count, seek::Catalogue& catalogue,
                                               const Table& table) {
    Workspace& workspace = Workspace::of_this_thread();
    Buffer<uint8_t> sample;
    for (int number = 0; number < count; ++number) {
        const auto image =
            workspace.from_jpeg(*workspace.read(paths[number]), kTraining, number, {&catalogue, kMostPixels});
        if (!image) {
            std::fprintf(stderr, "The native decoder declines %s.\n", paths[number]);
            return 1;
        }
        write_sample(*image, table, {sample.reserve(table.item_size * 3 * 224 * 224), 3, false, true});
    }
    return 0;
}

int main(int count, char** arguments) {
    const std::string_view code = count > 3 ? arguments[1] : "", mode = count > 3 ? arguments[2] : "";
    if ((code != "portable" && code != "vector" && code != "narrow") || (mode != "digest" && mode != "train")) {
        std::fprintf(stderr, "Usage: driver portable|vector|narrow digest|train FILE...\n");
        return 2;
    }
    if (set_vectorised(code != "portable", code == "vector") != (code != "portable")) {
        std::fprintf(stderr, "There is no vector code for this processor.\n");
        return 1;
    }
    seek::Catalogue catalogue;
    Workspace& workspace = Workspace::of_this_thread();
    for (int index = 3; index < count; ++index) {
        if (mode == "digest") {
            print_digests(arguments[index], index, catalogue);
        } else if (const std::optional<Bytes> file = workspace.read(arguments[index])) {
            workspace.seek_entry(*file, catalogue);
        } else {
            std::fprintf(stderr, "Cannot read %s.\n", arguments[index]);
            return 1;
        }
    }
    return mode == "train" ? train(arguments + 3, count - 3, catalogue, random_table(4)) : 0;
}
