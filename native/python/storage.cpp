#include "python/storage.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <system_error>

#include "python/gil.h"
#include "seek/merger.h"
#include "storage/read_pool.h"
#include "storage/tar_members.h"

namespace nb = nanobind;

namespace feedline {
namespace {

using storage::Contents;
using storage::Read;
using storage::ReadPool;
using storage::Request;
using storage::Shard;

std::string encoded_path(nb::handle path) {
    PyObject* result = nullptr;
    if (!PyUnicode_FSConverter(path.ptr(), &result)) throw nb::python_error();
    const auto bytes = nb::steal<nb::bytes>(result);
    return {bytes.c_str(), bytes.size()};
}

template <class Work>
auto raising_os_errors(Work work) {
    try {
        return without_gil(work);
    } catch (const std::system_error& error) {
        errno = error.code().value();
        PyErr_SetFromErrno(PyExc_OSError);
        throw nb::python_error();
    }
}

Request read_request(nb::handle given) {
    using Part = std::tuple<size_t, size_t, size_t, int64_t>;
    Request request;
    request.path = encoded_path(given[0]);
    if (const auto part = nb::cast<std::optional<Part>>(given[1])) {
        const auto [start, stop, file_size, changed] = *part;
        request.part = {start, stop, file_size, changed};
    }
    if (const nb::object catalogue = given[2]; !catalogue.is_none())
        request.packs = nb::cast<seek::Catalogue&>(catalogue).packs;
    if (const auto jpeg = nb::cast<std::optional<std::tuple<size_t, size_t>>>(given[3]))
        std::tie(request.jpeg_start, request.jpeg_size) = *jpeg;
    return request;
}

struct Pool {
    const std::shared_ptr<ReadPool> pool;

    Pool(size_t consumers, size_t budget) : pool(std::make_shared<ReadPool>(consumers, budget)) {}
    ~Pool() { close(); }

    void close() const {
        if (pool->is_inherited())
            new std::shared_ptr(pool);  // Its destructor would wait for threads that this process does not have.
        else
            pool->close();
    }
};

class Reads {
public:
    Reads(const Pool& owner, const nb::list& requests) : pool_(owner.pool) {
        for (const nb::handle each : requests) reads_.emplace_back(new Read)->request = read_request(each);
        without_gil([&] {
            pool_->add(reads_);
            return true;
        });
    }
    ~Reads() {
        if (!pool_->is_inherited()) pool_->discard(reads_);
    }

    nb::object take(size_t number, double seconds) {
        Read& read = *reads_.at(number);
        if (pool_->is_inherited()) return nb::none();
        std::optional<Contents> contents = pool_->take(read, 0);
        if (!contents) contents = without_gil([&] { return pool_->take(read, seconds); });
        if (!contents) return nb::bool_(false);
        if (!contents->data) return nb::none();
        const nb::capsule owner(contents->data.get(),
                                [](void* data) noexcept { delete[] static_cast<uint8_t*>(data); });
        return nb::cast(nb::ndarray<nb::numpy, const uint8_t>(contents->data.release(), {contents->size}, owner));
    }

private:
    const std::shared_ptr<ReadPool> pool_;
    std::vector<std::shared_ptr<Read>> reads_;
};

}  // namespace

void bind_storage(nb::module_& module) {
    using seek::Merger;
    nb::class_<Merger>(module, "Merger")
        .def("__init__",
             [](Merger* self, const nb::list& names, int descriptor) {
                 std::vector<std::string> paths;
                 for (const nb::handle name : names) paths.push_back(encoded_path(name));
                 raising_os_errors([&] { return new (self) Merger(paths, descriptor); });
             })
        .def_prop_ro("states", &Merger::states)
        .def("advance", [](Merger& self) { return raising_os_errors([&] { return self.advance(); }); });
    nb::class_<Pool>(module, "ReadPool")
        .def(nb::init<size_t, size_t>())
        .def("close", &Pool::close)
        .def_prop_ro("is_slow", [](const Pool& self) { return self.pool->is_slow(); })
        .def_prop_ro("concurrency", [](const Pool& self) { return self.pool->concurrency(); })
        .def_prop_ro("latency", [](const Pool& self) { return self.pool->latency(); });
    nb::class_<Reads>(module, "Reads").def(nb::init<const Pool&, const nb::list&>()).def("take", &Reads::take);
    nb::class_<Shard>(module, "Shard")
        .def("__init__",
             [](Shard* self, nb::handle path, size_t size, int64_t changed, size_t end, size_t samples,
                bool is_original) { new (self) Shard{encoded_path(path), size, changed, end, samples, is_original}; });
}

}  // namespace feedline
