// Augments, erases and mixes any pixels with any settings. It must touch no wrong memory, and must give the same bytes
// with either instruction set.
#include <fuzzer/FuzzedDataProvider.h>

#include "augment/erasing.h"
#include "augment/mixing.h"
#include "augment/operations.h"
#include "choices.h"

using namespace feedline;
using namespace feedline::augment;
using namespace feedline::fuzz;

namespace {

// Reads settings from the input. They keep only to the rules that the bindings check.
class Settings {
public:
    Settings(const uint8_t* data, size_t size) : input_(data, size) {}

    int whole(int least, int most) { return input_.ConsumeIntegralInRange(least, most); }
    double share() { return whole(0, 16) / 16.0; }

    // Most numbers are of the usual size, and a few are anything at all.
    double number() {
        if (whole(0, 15) < 15) return whole(-128, 127) / 10.0;
        const auto bits = input_.ConsumeIntegral<uint64_t>();
        return load<double>(&bits);
    }

    Operations operations(int depth) {
        return several(whole(0, 3), [&] { return operation(depth); });
    }

    Erasing erasing() {
        const int fewest = whole(0, 2);
        return {share(),
                {share(), std::abs(number())},
                {number(), number()},
                {fewest, fewest + whole(0, 2)},
                upto(Erasing::Fill::kColour),
                {1, 2, 3},
                stream()};
    }

    Mixer mixer() {
        const double longest = share();
        const auto sides = whole(0, 1) ? std::optional(std::array{longest * share(), longest}) : std::nullopt;
        return {whole(1, 99) / 20.0, whole(0, 3) / 2.0, sides, share(), share(), whole(0, 1) == 1};
    }

    template <class Enum>
    Enum upto(Enum last) {
        return Enum(whole(0, int(last)));
    }

    template <class Make>
    auto several(int count, Make make) -> std::vector<decltype(make())> {
        std::vector<decltype(make())> all;
        while (count-- > 0) all.push_back(make());
        return all;
    }

private:
    uint64_t stream() { return whole(0, 255); }
    std::array<uint8_t, 3> fill() { return {7, 7, uint8_t(whole(7, 8))}; }

    Entry entry() {
        const Action action = upto(Action::kShiftByHeight);
        const Effect effect = upto(Effect::kHue);
        const Filter filter = upto(Filter::kNearest);
        if (whole(0, 1)) {
            return TimmEntry{action,
                             effect,
                             upto(Level::kSolarizeAdd),
                             {number(), number()},
                             share(),
                             number(),
                             number(),
                             number(),
                             {filter, Filter::kBicubic},
                             fill()};
        }
        const int bins = whole(2, 4);
        const auto magnitudes = several(bins * whole(0, 1), [&] { return number(); });
        return TorchvisionEntry{action, effect, share(), bins, magnitudes, {}, whole(0, 1) == 1, filter, fill()};
    }

    Operation operation(int depth) {
        const int count = whole(1, 3);
        const auto weights = [&] { return several(count, [&] { return share(); }); };
        switch (whole(0, depth < 2 ? 4 : 3)) {
            case 0: {
                const auto entries = [&] { return several(whole(0, 2), [&] { return entry(); }); };
                return {Policy{several(count, entries), whole(0, 3), whole(0, 1) ? weights() : std::vector<double>(),
                               stream()}};
            }
            case 1:
                return {Jitter{several(count, [&] { return Jitter::Range{upto(Effect::kHue), number(), number()}; }),
                               stream()}};
            case 2:
                return {Grayscale{}};
            case 3:
                return {Choices{0, uint8_t(whole(0, 255)), uint8_t(whole(0, 47)), uint8_t(whole(0, 47)), 0}.geometry()};
            default:
                return {RandomChoice{several(count, [&] { return operations(depth + 1); }), weights(), stream()}};
        }
    }

    FuzzedDataProvider input_;
};

Pixels result_of(Bytes input, bool vectorised) {
    set_vectorised(vectorised);
    Settings settings(input.data, input.size);
    const int channels = settings.whole(0, 1) ? 3 : 1, planes = settings.whole(0, 3) ? channels : 1;
    const Size size{settings.whole(1, 70), settings.whole(1, 40)};
    const uint64_t key = settings.whole(0, 255);
    const Dtype dtype = settings.upto(Dtype::kFloat64);
    const size_t count = settings.whole(1, 5), area = size.width * size.height;
    const bool channels_last = settings.whole(0, 1);

    // Each buffer ends with its last item, so that the sanitizer sees any overrun.
    Pixels levels(planes * area), batch(count * channels * area * item_size(dtype));
    for (size_t index = 0; index < levels.size(); ++index) levels[index] = input[index % input.size];
    const Planes image{levels.data(), planes, size.width, size.height, size.width, ptrdiff_t(planes > 1 ? area : 0)};
    Pixels result = pixels_of(augmented(image, channels, settings.operations(0), key));

    const Eraser eraser{settings.several(settings.whole(0, 2), [&] { return settings.erasing(); }), item_size(dtype),
                        dtype, std::vector<double>(2 * kDirections, 0.6)};
    const Mixer mixer = settings.mixer();
    std::vector<Blend> blends;
    for (size_t row = 0; row < count; ++row) {
        eraser.erase({batch.data() + row * batch.size() / count, channels, channels_last, false}, size, key + row);
        blends.push_back(mixer.draw(key + row, size.height, size.width));
    }
    const size_t depth = channels_last ? channels : 1;
    mix({batch.data(), dtype, count, channels / depth, size_t(size.height), size_t(size.width), depth}, blends.data());
    result.insert(result.end(), batch.begin(), batch.end());
    return result;
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
    if (size == 0) return 0;
    expect(result_of({data, size}, true) == result_of({data, size}, false), "the instruction set changes no result");
    return 0;
}
