#include "python/edits.h"

#include "image/output.h"
#include "python/arguments.h"
#include "python/gil.h"
#include "python/recycled.h"
#include "workspace.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace feedline::edits {
namespace {

using PixelsArray = nb::ndarray<const uint8_t, nb::ndim<3>, nb::c_contig, nb::device::cpu>;
using ValuesArray = nb::ndarray<nb::ro, nb::shape<-1, 256>, nb::c_contig, nb::device::cpu>;
using SampleArray = nb::ndarray<nb::ndim<3>, nb::device::cpu>;

// These are in the order of Pillow's numbers.
constexpr std::array kPillowFilters{Filter::kNearest, Filter::kLanczos, Filter::kBilinear,
                                    Filter::kBicubic, Filter::kBox,     Filter::kHamming};

// Reads the tuple that describes one edit.
class EditReader {
public:
    explicit EditReader(nb::handle edit) : edit_(edit) {}

    // Returns nothing if a number is too large for the native code.
    std::optional<Step> read() {
        const Step step = read_any();
        return fits_ ? std::optional(step) : std::nullopt;
    }

private:
    Step read_any() {
        if (is("crop", 4)) {
            const int left = number(1), top = number(2);
            return Crop{{{left, number(3) - left}, {top, number(4) - top}}};
        }
        if (is("flip", 1)) return Mirror{flag(1)};
        if (is("resize", 4)) return Resize{{number(1), number(2)}, filter(3), flag(4)};
        refuse("an edit must be a tuple that describes a crop, a flip or a resize, not {!r}", edit_);
    }

    PyObject* item(int index) const { return PyTuple_GET_ITEM(edit_.ptr(), index); }

    bool is(const char* name, int arguments) const {
        return PyTuple_Check(edit_.ptr()) && PyTuple_GET_SIZE(edit_.ptr()) == 1 + arguments &&
               PyUnicode_Check(item(0)) && PyUnicode_CompareWithASCIIString(item(0), name) == 0;
    }

    int number(int index) {
        int overflow = 0;
        const long value = PyLong_AsLongAndOverflow(item(index), &overflow);
        if (value == -1 && PyErr_Occurred()) throw nb::python_error();
        if (overflow == 0 && -kLongestSide <= value && value <= kLongestSide) return int(value);
        fits_ = false;
        return -1;
    }

    bool flag(int index) const {
        if (!PyBool_Check(item(index))) refuse("item {} of the edit {!r} must be True or False", index, edit_);
        return item(index) == Py_True;
    }

    Filter filter(int index) {
        const size_t resample = number(index);
        if (resample >= kPillowFilters.size()) refuse("the filter of the edit {!r} must be from 0 to 5", edit_);
        return kPillowFilters[resample];
    }

    const nb::handle edit_;
    bool fits_ = true;
};

std::optional<Geometry> read_edits(nb::handle edits) {
    Geometry geometry;
    for (nb::handle edit : edits) {
        const std::optional<Step> step = EditReader(edit).read();
        if (!step) return {};
        geometry.push_back(*step);
    }
    return geometry;
}

// Returns a new array of the planes that `render(workspace, geometry)` gives, or None if the image is declined.
template <class Render>
nb::object edited(nb::handle edits, int channels, Size size, Render render) {
    const std::optional<Geometry> geometry = read_edits(edits);
    // The result's memory can only be taken with the GIL, so its size is worked out first.
    Plan plan;
    if (!geometry || !resolve(*geometry, size, 0, plan)) return nb::none();
    try {
        const RecycledPlanes result(channels, plan.sizes.back());
        const bool rendered = without_gil([&] {
            const std::optional<Planes> image = render(Workspace::of_this_thread(), *geometry);
            if (image) write_sample(*image, {}, {result.planes().origin, channels, false, false});
            return image.has_value();
        });
        return rendered ? result.array() : nb::none();
    } catch (const std::bad_alloc&) {
        return nb::none();  // Python then tries Pillow, which raises its own error.
    }
}

class Jpeg {
public:
    Jpeg(nb::bytes data, seek::Catalogue* catalogue, uint64_t most_pixels) : data_(std::move(data)) {
        const Bytes file{reinterpret_cast<const uint8_t*>(data_.c_str()), data_.size()};
        try {
            checked_ = without_gil([&] { return Workspace::of_this_thread().check(file, catalogue, most_pixels); });
        } catch (const std::bad_alloc&) {
            // The file is left to Pillow.
        }
    }

    bool sound() const { return checked_.has_value(); }

    nb::tuple shape() const {
        if (!checked_) return nb::make_tuple(0, 0, 0);
        return nb::make_tuple(checked_->channels, checked_->size.height, checked_->size.width);
    }

    nb::object edit(nb::handle edits) const {
        if (!checked_) return nb::none();
        return edited(edits, checked_->channels, checked_->size, [&](Workspace& workspace, const Geometry& geometry) {
            return workspace.from_checked(*checked_, geometry);
        });
    }

private:
    const nb::bytes data_;
    std::optional<CheckedJpeg> checked_;
};

nb::object edit_planes(const PlanesArray& array, nb::handle edits) {
    const Planes planes = view(array);
    return edited(
        edits, planes.channels, {planes.width, planes.height},
        [&](Workspace& workspace, const Geometry& geometry) { return workspace.from_planes(planes, geometry); });
}

int checked_depth(int64_t depth) {
    if (depth != 1 && depth != 3 && depth != 4) refuse("a pixel must have 1, 3 or 4 bytes, not {}", depth);
    return int(depth);
}

nb::object edit_interleaved(const PixelsArray& array, nb::handle edits) {
    const Interleaved pixels{array.data(), checked_size(array.shape(1), array.shape(0)), checked_depth(array.shape(2))};
    return edited(edits, pixels.channels(), pixels.size, [&](Workspace& workspace, const Geometry& geometry) {
        return workspace.from_pixels(pixels, geometry, 0);
    });
}

nb::object to_interleaved(const PlanesArray& array, int64_t wanted_depth) {
    const Planes planes = view(array);
    const int depth = checked_depth(wanted_depth);
    if (depth < planes.channels) refuse("{} channels do not fit a pixel of {} byte", planes.channels, depth);
    const RecycledPlanes result(depth, {planes.width, planes.height});
    without_gil([&] {
        if (depth == 4) {
            write_rgbx(planes, result.planes().origin);
        } else {
            write_sample(planes, {}, {result.planes().origin, depth, true, false});
        }
        return true;
    });
    return result.interleaved_array();
}

bool is_laid_out(const SampleArray& array, std::array<int64_t, 3> strides) {
    for (size_t axis = 0; axis < 3; ++axis) {
        if (array.shape(axis) > 1 && array.stride(axis) != strides[axis]) return false;
    }
    return true;
}

Table checked_table(const ValuesArray& values, const SampleArray& out) {
    if (out.dtype() != (values.is_valid() ? values.dtype() : nb::dtype<uint8_t>()))
        refuse("the target must have the table's dtype, or uint8 if there is no table");
    if (!values.is_valid()) return {};
    if (values.itemsize() > 8) refuse("a table's items must have 1, 2, 4 or 8 bytes, not {}", values.itemsize());
    if (values.shape(0) != out.shape(0))
        refuse("the table must have a row for each of {} channels, not {}", out.shape(0), values.shape(0));
    return {{static_cast<const uint8_t*>(values.data()), values.nbytes()}, values.itemsize()};
}

void write_looked_up(const PlanesArray& array, const ValuesArray& values, const SampleArray& out, bool bypass_cache) {
    const Planes planes = view(array);
    const int64_t channels = out.shape(0), height = out.shape(1), width = out.shape(2);
    if ((channels != planes.channels && channels != 3) || height != planes.height || width != planes.width) {
        refuse("planes of shape ({}, {}, {}) cannot fill a target of shape ({}, {}, {})", planes.channels,
               planes.height, planes.width, channels, height, width);
    }
    const Table table = checked_table(values, out);
    if (reinterpret_cast<uintptr_t>(out.data()) % table.item_size != 0)
        refuse("the target must be aligned to its items of {} bytes", table.item_size);
    const bool channels_last = !is_laid_out(out, {height * width, width, 1});
    if (channels_last && !is_laid_out(out, {1, width * channels, channels})) {
        refuse("the target must be contiguous or channels-last, but its strides are ({}, {}, {}) items", out.stride(0),
               out.stride(1), out.stride(2));
    }
    without_gil([&] {
        write_sample(planes, table, {out.data(), int(channels), channels_last, bypass_cache});
        return true;
    });
}

}  // namespace
}  // namespace feedline::edits

void feedline::bind_edits(nb::module_& module) {
    using namespace edits;
    // Converting another dtype would change the pixels in silence, and a converted target would be a copy.
    const auto unconverted = nb::arg().noconvert();
    nb::class_<Jpeg>(module, "Jpeg")
        .def(nb::init<nb::bytes, seek::Catalogue*, uint64_t>(), "data"_a, "catalogue"_a.none(), "most_pixels"_a)
        .def_prop_ro("sound", &Jpeg::sound)
        .def_prop_ro("shape", &Jpeg::shape)
        .def("edit", &Jpeg::edit);
    module.def("edit_pixels", &edit_planes, unconverted, nb::arg());
    module.def("edit_interleaved", &edit_interleaved, unconverted, nb::arg());
    module.def("interleave", &to_interleaved, unconverted, nb::arg());
    module.def("look_up", &write_looked_up, "planes"_a.noconvert(), "table"_a.noconvert().none(), "out"_a.noconvert(),
               "bypass_cache"_a = false);
}
