// Defines feedline._native. Each call checks its arguments and then works without the GIL. _native.pyi describes them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>

#include <deque>
#include <stdexcept>

#include "image/output.h"
#include "python/augment.h"
#include "python/colour.h"
#include "python/edits.h"
#include "python/gil.h"
#include "python/recipe.h"
#include "python/shard_run.h"
#include "python/storage.h"
#include "workspace.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace feedline {
namespace {

template <class T, int Dimensions = 1>
using Input = nb::ndarray<const T, nb::ndim<Dimensions>, nb::c_contig, nb::device::cpu>;
using TableArray = nb::ndarray<nb::ro, nb::shape<-1, 256>, nb::c_contig, nb::device::cpu>;
using BatchArray = nb::ndarray<nb::ndim<4>, nb::device::cpu>;
using Flags = nb::ndarray<uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr size_t kLargestCachedBatch = 8 << 20;
constexpr size_t kMostPrefetched = 1 << 10;

void require(bool condition, const char* rule) {
    if (!condition) throw std::invalid_argument(rule);
}

size_t checked_index(int64_t index, size_t count) {
    if (index < 0 || size_t(index) >= count) throw std::out_of_range("an index or a row is out of range");
    return index;
}

std::string to_string(const nb::bytes& bytes) {
    return {bytes.c_str(), bytes.size()};
}

// Keeps the contents of a bytes-like object in place. The GIL must be held to construct or destroy one.
class Borrowed {
public:
    explicit Borrowed(nb::handle object) {
        if (PyObject_GetBuffer(object.ptr(), &view_, PyBUF_SIMPLE) != 0) throw nb::python_error();
    }
    Borrowed(const Borrowed&) = delete;
    Borrowed& operator=(const Borrowed&) = delete;
    ~Borrowed() { PyBuffer_Release(&view_); }

    Bytes bytes() const { return {static_cast<const uint8_t*>(view_.buf), size_t(view_.len)}; }

private:
    Py_buffer view_;
};

struct InMemory {
    Borrowed data, seek_entry;

    explicit InMemory(nb::handle file) : data(file.attr("data")), seek_entry(file.attr("seek_entry")) {}
};

// Does what follows a sample's leading geometry. An empty or false result declines the sample.
struct Finish {
    augment::Operations operations;
    Table table;
    augment::Eraser eraser;

    std::optional<Planes> augmented(const std::optional<Planes>& image, int channels, uint64_t key) const {
        return image ? augment::augmented(*image, channels, operations, key) : std::nullopt;
    }

    bool write(const Planes& image, const Target& target, uint64_t key) const {
        write_sample(image, table, target);
        return eraser.erase(target, {image.width, image.height}, key);
    }
};

class Batch {
public:
    Batch(const BatchArray& array, const Finish& finish, int channels)
        : finish_(finish),
          data_(static_cast<uint8_t*>(array.data())),
          rows_(array.shape(0)),
          height_(array.shape(2)),
          width_(array.shape(3)),
          row_bytes_(array.stride(0) * ptrdiff_t(finish.table.item_size)),
          channels_(channels),
          channels_last_(!has_strides(array, {height_ * width_, width_, 1})),
          bypass_cache_(array.nbytes() > kLargestCachedBatch) {
        require(array.shape(1) == size_t(channels) && finish.table.suits(channels),
                "the image, the table and the batch must have as many channels");
        require(array.itemsize() == finish.table.item_size, "the batch must have the table's dtype");
        require(reinterpret_cast<uintptr_t>(data_) % finish.table.item_size == 0, "the batch must be aligned");
        require(!channels_last_ || has_strides(array, {1, width_ * channels, channels}),
                "the batch must be contiguous or channels-last");
    }

    // Returns false if the sample is declined, or if its size differs from the batch's.
    bool write(const std::optional<Planes>& shaped, int64_t row, uint64_t key) const {
        const std::optional<Planes> image = finish_.augmented(shaped, channels_, key);
        if (!image || image->width != width_ || image->height != height_) return false;
        const ptrdiff_t index = checked_index(row, rows_);
        return finish_.write(*image, {data_ + index * row_bytes_, channels_, channels_last_, bypass_cache_}, key);
    }

private:
    static bool has_strides(const BatchArray& array, std::array<int64_t, 3> strides) {
        for (size_t axis = 1; axis < 4; ++axis) {
            if (array.size() != 0 && array.shape(axis) > 1 && array.stride(axis) != strides[axis - 1]) return false;
        }
        return true;
    }

    const Finish& finish_;
    uint8_t* const data_;
    const size_t rows_;
    const int64_t height_, width_;
    const ptrdiff_t row_bytes_;
    const int channels_;
    const bool channels_last_, bypass_cache_;
};

// Views images of one size, with their channels interleaved.
struct Images {
    const uint8_t* data;
    Size size;
    int channels;

    template <class Array>
    explicit Images(const Array& array) : data(array.data()) {
        const size_t last = array.ndim() - 1;
        const size_t height = array.shape(last - 2), width = array.shape(last - 1), depth = array.shape(last);
        require(depth == 1 || depth == 3, "an image must have 1 or 3 channels");
        require(std::min(width, height) >= 1 && std::max(width, height) <= kLongestSide,
                "an image's sides must be from 1 to 2**24 pixels");
        size = {int(width), int(height)};
        channels = depth;
    }

    size_t bytes_each() const { return size_t(size.width) * size.height * channels; }

    // Small images in shuffled order end before the processor's own prefetcher has seen a pattern in the reads.
    void prefetch(size_t index) const {
        for (size_t offset = 0; offset < std::min(bytes_each(), kMostPrefetched); offset += 64)
            __builtin_prefetch(data + index * bytes_each() + offset);
    }

    std::optional<Planes> render(size_t index, const Geometry& geometry, uint64_t key) const {
        return Workspace::of_this_thread().from_pixels({data + index * bytes_each(), size, channels}, geometry, key);
    }
};

class Pipeline {
public:
    Pipeline(nb::handle geometry, const TableArray& table, bool exif, nb::handle operations, nb::handle eraser)
        : geometry_(read_geometry(geometry)), exif_(exif) {
        if (table.is_valid()) {
            require(table.itemsize() <= 8 && table.shape(0) > 0,
                    "a table must have rows, and items of 8 bytes at most");
            finish_.table = Table({static_cast<const uint8_t*>(table.data()), table.nbytes()}, table.itemsize());
            finish_.table.find_normalisations();
        }
        finish_.operations = augment::read_operations(operations);
        finish_.eraser = augment::read_eraser(eraser, finish_.table.item_size);
    }

    size_t files(const nb::bytes& prefix, const nb::bytes& names, const Input<int64_t>& offsets,
                 const Input<int64_t>& indices, const Input<uint64_t>& keys, const BatchArray& out,
                 const Input<int64_t>& rows, const Flags& done, size_t start, seek::Catalogue* catalogue,
                 uint64_t most_pixels) const {
        const size_t count = indices.size();
        require(keys.size() == count && rows.size() == count && done.size() == count,
                "each sample needs a key, a row and a flag");
        require(offsets.size() > 0, "offsets must not be empty");
        const Batch batch(out, finish_, 3);
        const std::string folder = to_string(prefix);
        const std::string_view all_names(names.c_str(), names.size());
        return without_gil([&] {
            std::string path;
            for (size_t sample = start; sample < count; ++sample) {
                const int64_t* const name = offsets.data() + checked_index(indices(sample), offsets.size() - 1);
                path.assign(folder).append(all_names.substr(name[0], size_t(name[1]) - size_t(name[0])));
                if (!batch.write(render(path, keys(sample), {catalogue, most_pixels}), rows(sample), keys(sample)))
                    return sample;
                __atomic_store_n(done.data() + sample, 1, __ATOMIC_RELEASE);
            }
            return count;
        });
    }

    size_t in_memory(const nb::list& files, const Input<uint64_t>& keys, const BatchArray& out,
                     const Input<int64_t>& rows, const Flags& done, size_t start, seek::Catalogue* catalogue,
                     uint64_t most_pixels) const {
        const size_t count = keys.size();
        require(files.size() == count && rows.size() == count && done.size() == count,
                "each sample needs a key, a row and a flag");
        const Batch batch(out, finish_, 3);
        std::deque<InMemory> held;
        for (size_t sample = start; sample < count; ++sample) held.emplace_back(nb::object(files[sample]));
        return without_gil([&] {
            for (size_t sample = start; sample < count; ++sample) {
                const auto image = render(held[sample - start], keys(sample), {catalogue, most_pixels});
                if (!batch.write(image, rows(sample), keys(sample))) return sample;
                __atomic_store_n(done.data() + sample, 1, __ATOMIC_RELEASE);
            }
            return count;
        });
    }

    size_t in_run(const ShardRun& run, const Input<int64_t>& indices, const Input<uint64_t>& keys,
                  const BatchArray& out, const Input<int64_t>& rows, const Flags& done, size_t start,
                  seek::Catalogue* catalogue, uint64_t most_pixels) const {
        const size_t count = indices.size();
        require(keys.size() == count && rows.size() == count && done.size() == count,
                "each sample needs a key, a row and a flag");
        const Batch batch(out, finish_, 3);
        return without_gil([&] {
            for (size_t sample = start; sample < count; ++sample) {
                const auto image = render(run.image(indices(sample)), keys(sample), {catalogue, most_pixels});
                if (!batch.write(image, rows(sample), keys(sample))) return sample;
                __atomic_store_n(done.data() + sample, 1, __ATOMIC_RELEASE);
            }
            return count;
        });
    }

    size_t arrays(const Input<uint8_t, 4>& array, const Input<int64_t>& indices, const Input<uint64_t>& keys,
                  const BatchArray& out, const Input<int64_t>& rows, size_t start) const {
        const size_t count = indices.size();
        require(keys.size() == count && rows.size() == count, "each sample needs a key and a row");
        const Images images(array);
        const Batch batch(out, finish_, images.channels);
        return without_gil([&] {
            for (size_t sample = start; sample < count; ++sample) {
                const size_t index = checked_index(indices(sample), array.shape(0));
                if (sample + 2 < count) images.prefetch(checked_index(indices(sample + 2), array.shape(0)));
                if (!batch.write(images.render(index, geometry_, keys(sample)), rows(sample), keys(sample)))
                    return sample;
            }
            return count;
        });
    }

    nb::object file(const nb::bytes& name, uint64_t key, seek::Catalogue* catalogue, uint64_t most_pixels) const {
        const std::string path = to_string(name);
        return new_sample(3, key, [&] { return render(path, key, {catalogue, most_pixels}); });
    }

    nb::object one_in_memory(nb::handle file, uint64_t key, seek::Catalogue* catalogue, uint64_t most_pixels) const {
        const InMemory held(file);
        return new_sample(3, key, [&] { return render(held, key, {catalogue, most_pixels}); });
    }

    nb::object array(const Input<uint8_t, 3>& array, uint64_t key) const {
        const Images images(array);
        return new_sample(images.channels, key, [&] { return images.render(0, geometry_, key); });
    }

private:
    std::optional<Planes> render(const std::string& path, uint64_t key, DecodeOptions options) const {
        options.exif = exif_;
        try {
            Workspace& workspace = Workspace::of_this_thread();
            const std::optional<Bytes> bytes = workspace.read(path);
            return bytes ? workspace.from_jpeg(*bytes, geometry_, key, options) : std::nullopt;
        } catch (const std::bad_alloc&) {
            return {};  // Python then tries Pillow, and its error names the file.
        }
    }

    std::optional<Planes> render(const InMemory& file, uint64_t key, DecodeOptions options) const {
        options.seek_entry = file.seek_entry.bytes();
        return render(file.data.bytes(), key, options);
    }

    std::optional<Planes> render(Bytes file, uint64_t key, DecodeOptions options) const {
        options.exif = exif_;
        try {
            return Workspace::of_this_thread().from_jpeg(file, geometry_, key, options);
        } catch (const std::bad_alloc&) {
            return {};
        }
    }

    template <class Render>
    nb::object new_sample(int channels, uint64_t key, Render render) const {
        require(finish_.table.suits(channels), "the image and the table must have as many channels");
        const bool channels_last = finish_.table.bytes.empty();
        std::unique_ptr<uint8_t[]> memory;
        const std::optional<Planes> image = without_gil([&] {
            const std::optional<Planes> planes = finish_.augmented(render(), channels, key);
            if (!planes) return planes;
            memory.reset(new uint8_t[finish_.table.item_size * channels * planes->width * planes->height]);
            return finish_.write(*planes, {memory.get(), channels, channels_last, false}, key) ? planes : std::nullopt;
        });
        if (!image) return nb::none();
        const int64_t width = image->width, height = image->height;
        const size_t shape[] = {size_t(channels), size_t(height), size_t(width)};
        const int64_t planar[] = {height * width, width, 1}, interleaved[] = {1, width * channels, channels};
        const nb::capsule owner(memory.get(), [](void* data) noexcept { delete[] static_cast<uint8_t*>(data); });
        const nb::dlpack::dtype dtype{uint8_t(nb::dlpack::dtype_code::UInt), uint8_t(8 * finish_.table.item_size), 1};
        return nb::cast(
            nb::ndarray<nb::numpy>(memory.release(), 3, shape, owner, channels_last ? interleaved : planar, dtype));
    }

    Geometry geometry_;
    bool exif_;
    Finish finish_;
};

void bind_catalogue(nb::module_& module) {
    using seek::Catalogue;
    nb::enum_<seek::PackState>(module, "PackState")
        .value("LOADED", seek::PackState::kLoaded)
        .value("UNREADABLE", seek::PackState::kUnreadable)
        .value("DAMAGED", seek::PackState::kDamaged);
    nb::class_<Catalogue>(module, "Catalogue")
        .def(nb::init<>())
        .def("add_pack",
             [](Catalogue& self, const nb::bytes& name) {
                 return without_gil([&self, path = to_string(name)] { return self.add_pack(path); });
             })
        .def("remove_pack",
             [](Catalogue& self, const nb::bytes& name) {
                 without_gil([&self, path = to_string(name)] {
                     self.packs->remove(path);
                     return true;
                 });
             })
        .def("pack_pending",
             [](Catalogue& self, size_t largest) {
                 const std::vector<uint8_t> pack = without_gil([&] { return self.pack_pending(largest); });
                 return nb::bytes(reinterpret_cast<const char*>(pack.data()), pack.size());
             })
        .def("entry_for",
             [](Catalogue& self, nb::handle data) {
                 const Borrowed file(data);
                 const Bytes entry =
                     without_gil([&] { return Workspace::of_this_thread().seek_entry(file.bytes(), self); });
                 return nb::bytes(reinterpret_cast<const char*>(entry.data), entry.size);
             })
        .def_prop_ro("published_count", [](const Catalogue& self) { return self.packs->count(); })
        .def_prop_ro("pending_count", &Catalogue::pending_count)
        .def_prop_ro("pending_bytes", &Catalogue::pending_bytes)
        .def_prop_ro("hits", [](const Catalogue& self) { return self.hits.load(); })
        .def_prop_ro("misses", [](const Catalogue& self) { return self.misses.load(); });
}

}  // namespace
}  // namespace feedline

NB_MODULE(_native, module) {
    using namespace feedline;
    // Daemon threads may still hold these objects at exit.
    nb::set_leak_warnings(false);
    bind_catalogue(module);
    // Output arrays must never be converted, because the results would then go into a copy.
    nb::class_<Pipeline>(module, "Pipeline")
        .def(nb::init<nb::handle, const TableArray&, bool, nb::handle, nb::handle>(), "geometry"_a, "table"_a.none(),
             "exif"_a = false, "operations"_a = nb::tuple(), "eraser"_a = nb::none())
        .def("files", &Pipeline::files, "prefix"_a, "names"_a, "offsets"_a, "indices"_a, "keys"_a, "out"_a.noconvert(),
             "rows"_a, "done"_a.noconvert(), "start"_a, "catalogue"_a.none(), "most_pixels"_a)
        .def("in_memory", &Pipeline::in_memory, "files"_a, "keys"_a, "out"_a.noconvert(), "rows"_a,
             "done"_a.noconvert(), "start"_a, "catalogue"_a.none(), "most_pixels"_a)
        .def("in_run", &Pipeline::in_run, "run"_a, "indices"_a, "keys"_a, "out"_a.noconvert(), "rows"_a,
             "done"_a.noconvert(), "start"_a, "catalogue"_a.none(), "most_pixels"_a)
        .def("one_in_memory", &Pipeline::one_in_memory, "file"_a, "key"_a, "catalogue"_a.none(), "most_pixels"_a)
        .def("arrays", &Pipeline::arrays, "images"_a, "indices"_a, "keys"_a, "out"_a.noconvert(), "rows"_a, "start"_a)
        .def("file", &Pipeline::file, "path"_a, "key"_a, "catalogue"_a.none(), "most_pixels"_a)
        .def("array", &Pipeline::array, "image"_a, "key"_a);
    bind_colour(module);
    augment::bind_mixing(module);
    bind_edits(module);
    bind_storage(module);
    ShardRun::bind(module);
    module.def("take_costs", [] {
        const Costs costs = Workspace::of_this_thread().take_costs();
        return nb::make_tuple(costs.read_seconds, costs.decode_seconds, costs.index_hits, costs.index_misses);
    });
    module.def("set_vectorised", &set_vectorised, "wanted"_a, "avx512"_a = true);
}
