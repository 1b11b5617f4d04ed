#include "python/augment.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include "augment/mixing.h"
#include "python/arguments.h"
#include "python/fields.h"
#include "python/gil.h"
#include "python/recipe.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace feedline::augment {
namespace {

using Range = std::array<double, 2>;
using Colour = std::array<uint8_t, 3>;

constexpr int kMostBoxes = 1 << 16;

struct Meaning {
    std::string_view name;
    Action action;
    Effect effect = Effect::kInvert;  // A warp ignores this.
};

// The lower-case names are timm's, and the others are torchvision's.
constexpr Meaning kMeanings[] = {
    {"auto_contrast", Action::kEffect, Effect::kAutoContrast},
    {"equalize", Action::kEffect, Effect::kEqualize},
    {"invert", Action::kEffect, Effect::kInvert},
    {"posterize", Action::kEffect, Effect::kPosterize},
    {"solarize", Action::kEffect, Effect::kSolarize},
    {"solarize_add", Action::kEffect, Effect::kSolarizeAdd},
    {"color", Action::kEffect, Effect::kSaturation},
    {"contrast", Action::kEffect, Effect::kContrast},
    {"brightness", Action::kEffect, Effect::kBrightness},
    {"sharpness", Action::kEffect, Effect::kSharpness},
    {"gaussian_blur", Action::kEffect, Effect::kBlur},
    {"gaussian_blur_rand", Action::kUpTo, Effect::kBlur},
    {"desaturate", Action::kDesaturate, Effect::kSaturation},
    {"rotate", Action::kRotate},
    {"shear_x", Action::kShearX},
    {"shear_y", Action::kShearY},
    {"translate_x_abs", Action::kShiftX},
    {"translate_y_abs", Action::kShiftY},
    {"translate_x_rel", Action::kShiftByWidth},
    {"translate_y_rel", Action::kShiftByHeight},
    {"Identity", Action::kNothing},
    {"AutoContrast", Action::kEffect, Effect::kAutoContrast},
    {"Equalize", Action::kEffect, Effect::kEqualize},
    {"Invert", Action::kEffect, Effect::kInvert},
    {"Posterize", Action::kEffect, Effect::kPosterize},
    {"Solarize", Action::kEffect, Effect::kSolarize},
    {"Brightness", Action::kEnhance, Effect::kBrightness},
    {"Color", Action::kEnhance, Effect::kSaturation},
    {"Contrast", Action::kEnhance, Effect::kContrast},
    {"Sharpness", Action::kEnhance, Effect::kSharpness},
    {"Rotate", Action::kRotate},
    {"ShearX", Action::kShearX},
    {"ShearY", Action::kShearY},
    {"TranslateX", Action::kShiftX},
    {"TranslateY", Action::kShiftY},
};

Meaning meaning(nb::handle entry, const char* name) {
    const auto wanted = field<std::string>(entry, name);
    for (const Meaning& each : kMeanings) {
        if (each.name == wanted) return each;
    }
    refuse("{!r} is not an effect of a policy", entry.attr(name));
}

template <class Read>
auto read_each(nb::handle items, Read read) {
    std::vector<decltype(read(items))> all;
    for (nb::handle item : items) all.push_back(read(item));
    return all;
}

std::optional<Level> read_level(nb::handle entry) {
    if (entry.attr("level").is_none()) return {};
    if (field<std::string>(entry, "level") == "_translate_abs_level_to_arg") return Level::kTranslate;
    return choice<Level>(
        entry, "level",
        {"_rotate_level_to_arg", "_shear_level_to_arg", "_translate_rel_level_to_arg", "_enhance_level_to_arg",
         "_enhance_increasing_level_to_arg", "_minmax_level_to_arg", "_posterize_level_to_arg",
         "_posterize_increasing_level_to_arg", "_posterize_original_level_to_arg", "_solarize_level_to_arg",
         "_solarize_increasing_level_to_arg", "_solarize_add_level_to_arg"});
}

Filter read_filter(nb::handle resampling) {
    return warp_filter(nb::cast<int64_t>(nb::int_(resampling)));
}

TimmEntry read_timm_entry(nb::handle entry) {
    const Meaning what = meaning(entry, "effect");
    const std::vector<Filter> filters = read_each(entry.attr("resamplings"), read_filter);
    if (filters.empty()) refuse("an entry must have a filter");
    return {what.action,
            what.effect,
            read_level(entry),
            field<Range>(entry, "bounds"),
            field<double>(entry, "probability"),
            field<double>(entry, "magnitude"),
            field<double>(entry, "deviation"),
            field<double>(entry, "ceiling"),
            filters,
            field<Colour>(entry, "fill")};
}

TorchvisionEntry read_torchvision_entry(nb::handle entry) {
    const Meaning what = meaning(entry, "name");
    const auto magnitudes = field<std::optional<std::vector<double>>>(entry, "magnitudes");
    const bool has_amount = !magnitudes || !magnitudes->empty();
    const int bins = has_amount ? field<int>(entry, "bins") : 0;
    const auto bin = has_amount ? field<std::optional<int>>(entry, "bin") : std::nullopt;
    if ((magnitudes ? size_t(bins) != magnitudes->size() : bins < 2) || (bin && (*bin < 0 || *bin >= bins)))
        refuse("an entry's bins, bin and magnitudes must agree, and do not in {!r}", entry);
    return {what.action,
            what.effect,
            field<double>(entry, "probability"),
            bins,
            magnitudes.value_or(std::vector<double>()),
            bin,
            field<bool>(entry, "is_signed"),
            read_filter(entry.attr("resampling")),
            field<Colour>(entry, "fill")};
}

Entry read_entry(nb::handle entry) {
    if (class_name(entry) == "TimmEntry") return read_timm_entry(entry);
    return read_torchvision_entry(entry);
}

Jitter::Range read_range(nb::handle range) {
    const nb::object function = range[0];
    return {choice<Effect>(function, "__name__",
                           {"auto_contrast", "equalize", "invert", "grayscale", "posterize", "solarize", "solarize_add",
                            "brightness", "contrast", "saturation", "sharpness", "blur", "hue"}),
            nb::cast<double>(range[1]), nb::cast<double>(range[2])};
}

std::vector<double> read_weights(nb::handle operation) {
    if (operation.attr("weights").is_none()) return {};
    const auto weights = field<std::vector<double>>(operation, "weights");
    if (weights.size() != nb::len(nb::handle(operation.attr("options")))) refuse("each option must have one weight");
    return weights;
}

Operation read_operation(nb::handle operation) {
    const std::string kind = class_name(operation);
    if (kind == "Geometric") return {read_geometry(operation.attr("geometry"))};
    if (kind == "Grayscale") return {Grayscale{}};
    if (kind != "Jitter" && kind != "Policy" && kind != "RandomChoice")
        throw nb::type_error((kind + " is not an operation of a recipe").c_str());
    const auto stream = field<uint64_t>(operation, "stream");
    if (kind == "Jitter") return {Jitter{read_each(operation.attr("ranges"), read_range), stream}};
    const nb::object options = operation.attr("options");
    if (kind == "RandomChoice")
        return {RandomChoice{read_each(options, read_operations), read_weights(operation), stream}};
    return {Policy{read_each(options, [](nb::handle option) { return read_each(option, read_entry); }),
                   field<int>(operation, "count"), read_weights(operation), stream}};
}

Erasing read_erasing(nb::handle erasing, nb::handle colours) {
    const auto count = field<std::array<int, 2>>(erasing, "count");
    if (count[0] < 0 || count[0] > count[1] || count[1] > kMostBoxes) refuse("an erasing's count is out of range");
    auto fill = Erasing::Fill::kColour;
    std::array<uint64_t, 3> colour{};
    if (nb::isinstance<nb::str>(erasing.attr("fill"))) {
        fill = choice<Erasing::Fill>(erasing, "fill", {"per pixel", "per channel"});
    } else {
        const auto bits = nb::cast<std::vector<uint64_t>>(colours[erasing].attr("ravel")().attr("tolist")());
        for (size_t channel = 0; channel < colour.size(); ++channel)
            colour[channel] = bits.at(std::min(channel, bits.size() - 1));
    }
    return {field<double>(erasing, "probability"),
            field<Range>(erasing, "area"),
            field<Range>(erasing, "log_aspect"),
            count,
            fill,
            colour,
            field<uint64_t>(erasing, "stream")};
}

// These are torch's names, in the order of Dtype.
Dtype read_dtype(const std::string& name, size_t wanted_size) {
    const std::array<std::string_view, 4> names{"torch.float16", "torch.bfloat16", "torch.float32", "torch.float64"};
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end() || item_size(Dtype(found - names.begin())) != wanted_size)
        refuse("{} is not a floating type of {} bytes", name, wanted_size);
    return Dtype(found - names.begin());
}

using BlendsArray = nb::ndarray<double, nb::shape<-1, sizeof(Blend) / sizeof(double)>, nb::c_contig, nb::device::cpu>;

void draw_blends(nb::handle settings, const nb::ndarray<const uint64_t, nb::ndim<1>, nb::device::cpu>& keys,
                 int32_t height, int32_t width, const BlendsArray& out) {
    const Mixer mixer{field<double>(settings, "mixup_alpha"),         field<double>(settings, "cutmix_alpha"),
                      field<std::optional<Range>>(settings, "sides"), field<double>(settings, "probability"),
                      field<double>(settings, "switch_probability"),  field<bool>(settings, "corrects")};
    const auto [shortest, longest] = mixer.sides.value_or(Range{0, 1});
    if (!(0 <= shortest && shortest <= longest && longest <= 1)) refuse("the sides must be from 0 to 1, in order");
    for (const double alpha : {mixer.mixup_alpha, mixer.cutmix_alpha}) {
        if (!(0 <= alpha && std::isfinite(alpha))) refuse("an alpha must be finite and not negative, not {}", alpha);
    }
    if (std::min(height, width) < 1 || out.shape(0) != keys.size())
        refuse("the image must have pixels, and each key a row to write to");
    for (size_t row = 0; row < keys.size(); ++row) store(&out(row, 0), mixer.draw(keys(row), height, width));
}

void mix_rows(const nb::ndarray<nb::ndim<5>, nb::c_contig, nb::device::cpu>& images, const std::string& dtype,
              const BlendsArray& array) {
    const MixedBatch batch{images.data(),   read_dtype(dtype, images.itemsize()),
                           images.shape(0), images.shape(1),
                           images.shape(2), images.shape(3),
                           images.shape(4)};
    if (reinterpret_cast<uintptr_t>(batch.data) % images.itemsize() != 0) refuse("the batch must be aligned");
    if (array.shape(0) != batch.count) refuse("each of {} samples needs a blend", batch.count);
    std::vector<Blend> blends;
    for (size_t row = 0; row < batch.count; ++row) {
        const Blend blend =
            blends.emplace_back(Blend{array(row, 0), array(row, 1), array(row, 2), array(row, 3), array(row, 4)});
        if (blend.has_box() && !(blend.bottom <= batch.height && 0 <= blend.left && blend.left <= blend.right &&
                                 blend.right <= batch.width))
            refuse("the box of sample {} must lie inside the image", row);
    }
    without_gil([&] {
        mix(batch, blends.data());
        return true;
    });
}

}  // namespace

Operations read_operations(nb::handle operations) {
    return read_each(operations, read_operation);
}

Eraser read_eraser(nb::handle source, size_t item_size) {
    Eraser eraser;
    if (source.is_none()) return eraser;
    const nb::object colours = source.attr("colours");
    eraser.erasings = read_each(source.attr("erasings"), [&](nb::handle each) { return read_erasing(each, colours); });
    eraser.item_size = item_size;
    const auto is_noise = [](const Erasing& erasing) { return erasing.fill != Erasing::Fill::kColour; };
    if (std::any_of(eraser.erasings.begin(), eraser.erasings.end(), is_noise)) {
        eraser.dtype = read_dtype(nb::str(nb::handle(source.attr("dtype"))).c_str(), item_size);
        using Directions = nb::ndarray<const double, nb::shape<2, kDirections>, nb::c_contig, nb::device::cpu>;
        const auto directions = field<Directions>(source, "directions");
        eraser.directions.assign(directions.data(), directions.data() + directions.size());
    }
    return eraser;
}

void bind_mixing(nb::module_& module) {
    module.def("draw_blends", &draw_blends, "mixer"_a, "keys"_a, "height"_a, "width"_a, "out"_a.noconvert());
    module.def("mix_rows", &mix_rows, "images"_a.noconvert(), "dtype"_a, "blends"_a);
}

}  // namespace feedline::augment
