// Runs the image code without Python, so that it is quick under an emulator.
//
//   driver CODE digest FILE...    prints a digest of each file under many edits, augmentations and kinds of output
//   driver CODE train FILE...     indexes the files, and then crops, flips and normalises each once
//   driver best                   names the best instruction set that it can use here
//
// CODE is portable, vector, or narrow, which is vector without AVX-512.
#include <cinttypes>
#include <cstdio>
#include <random>

#include "augment/erasing.h"
#include "augment/mixing.h"
#include "augment/operations.h"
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

void print_digest(Bytes bytes) {
    std::printf(" %016" PRIx64, seek::digest(bytes).key);
}

// Returns every effect, and every warp with every filter.
std::vector<augment::Entry> entries(std::mt19937& chance) {
    using namespace augment;
    std::vector<Entry> all;
    const auto add = [&](Action action, Effect effect, double most, Filter filter) {
        const double amount = most * (chance() % 101) / 100;
        all.push_back(
            TorchvisionEntry{action, effect, 1, 1, {amount}, 0, action != Action::kEffect, filter, {1, 2, 3}});
    };
    for (int number = 0; number <= int(Effect::kHue); ++number) {
        const Effect effect = Effect(number);
        const bool takes_level = effect == Effect::kSolarize || effect == Effect::kSolarizeAdd;
        add(Action::kEffect, effect, takes_level ? 128 : effect == Effect::kPosterize ? 8 : 2, Filter::kNearest);
    }
    for (const Filter filter : {Filter::kNearest, Filter::kBilinear, Filter::kBicubic}) {
        for (const Action action : {Action::kShearX, Action::kShearY}) add(action, Effect::kInvert, 1, filter);
        for (const Action action : {Action::kRotate, Action::kShiftX}) add(action, Effect::kInvert, 45, filter);
    }
    return all;
}

void print_augmented(const Planes& image, uint64_t key, std::mt19937& chance) {
    for (const augment::Entry& entry : entries(chance)) {
        const Planes result = augment::augmented(image, 3, {{augment::Policy{{{entry}}, 1, {}, 0}}}, key).value();
        std::vector<uint8_t> sample(3 * result.width * result.height);
        write_sample(result, Table(), {sample.data(), 3, false, false});
        print_digest({sample.data(), sample.size()});
    }
}

// Erases boxes of a batch with noise, and then mixes it.
void print_mixed(Size size, uint64_t key) {
    using namespace augment;
    constexpr size_t kRows = 3;
    const Dtype dtype = Dtype(key % 4);
    const Erasing noise{1, {0.3, 0.9}, {-0.5, 0.5}, {1, 2}, Erasing::Fill::kNoisePerPixel, {}, 0};
    Eraser eraser{{noise}, item_size(dtype), dtype, {}};
    for (size_t index = 0; index < 2 * kDirections; ++index) eraser.directions.push_back(index / 4096.5 - 1);
    const size_t row_bytes = 3 * size.width * size.height * item_size(dtype);
    std::vector<uint8_t> batch(kRows * row_bytes);
    std::vector<Blend> blends;
    for (size_t row = 0; row < kRows; ++row) {
        eraser.erase({batch.data() + row * row_bytes, 3, false, false}, size, key * kRows + row);
        blends.push_back(Mixer{0.8, 1, {}, 1, 0.3, true}.draw(key * kRows + row, size.height, size.width));
    }
    mix({batch.data(), dtype, kRows, 3, size_t(size.height), size_t(size.width), 1}, blends.data());
    print_digest({batch.data(), batch.size()});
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
        print_digest({sample.data(), size});
    }
    std::printf("\n");
    const Size size{1 + int(chance() % 70), 1 + int(chance() % 20)};
    const Geometry small{Resize{size, Filter::kBilinear, false}};
    if (const auto image =
            checked ? workspace.from_jpeg(*file, small, number, {&catalogue, kMostPixels}) : std::nullopt) {
        std::printf("augmented");
        print_augmented(*image, number, chance);
        print_mixed(size, number);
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
    if (count == 2 && arguments[1] == std::string_view("best")) {
#ifdef FEEDLINE_NEON
        std::puts("NEON");
#else
        std::puts(use_avx512() ? "AVX-512" : use_avx2() ? "AVX2" : "portable");
#endif
        return 0;
    }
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
