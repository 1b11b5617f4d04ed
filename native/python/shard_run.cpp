#include "python/shard_run.h"

#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "python/gil.h"

namespace nb = nanobind;

namespace feedline {
namespace {

using storage::PlacedMember;

// Gives None for bytes that are not UTF-8.
nb::object decoded(const void* data, size_t size, const char* errors) {
    if (PyObject* const text = PyUnicode_DecodeUTF8(static_cast<const char*>(data), size, errors))
        return nb::steal(text);
    if (!PyErr_ExceptionMatches(PyExc_UnicodeDecodeError)) throw nb::python_error();
    PyErr_Clear();
    return nb::none();
}

}  // namespace

ShardRun::ShardRun(const Numbers& starts, const Numbers& indices, std::vector<std::vector<uint32_t>> fields,
                   size_t image)
    : fields_(std::move(fields)), image_(image) {
    const int64_t *const first = starts.data(), *const last = first + starts.size();
    for (size_t sample = 0; sample < indices.size(); ++sample) {
        const int64_t* const next = std::upper_bound(first, last, indices(sample));
        if (next == first || next == last) throw std::out_of_range("an index is out of range");
        shards_.push_back(next - first - 1);
        numbers_.push_back(indices(sample) - next[-1]);
        pages_.push_back(numbers_.back() / storage::kPageSamples);
    }
}

bool ShardRun::read(const std::vector<storage::Shard*>& files, const std::vector<nb::bytes>& pages,
                    size_t largest_member, size_t longest_gap) {
    const size_t count = shards_.size();
    if (files.size() != count || pages.size() != count || std::count(files.begin(), files.end(), nullptr))
        throw std::invalid_argument("each sample needs a shard and a page");
    if (block_) throw std::invalid_argument("a run is read only once");
    std::vector<Bytes> views;
    for (const nb::bytes& page : pages) views.push_back({static_cast<const uint8_t*>(page.data()), page.size()});
    // New memory would cost a page fault for every 4 kB, so a thread uses its last block again once Python has let go.
    thread_local std::shared_ptr<Buffer<uint8_t>> block;
    if (block.use_count() != 1) block = std::make_shared<Buffer<uint8_t>>();
    block_ = block;
    std::vector<PlacedMember> placed;
    const std::optional<Bytes> bytes = without_gil([&]() -> std::optional<Bytes> {
        storage::TarRun run(fields_, largest_member, longest_gap);
        placed.resize(count * fields_.size());
        for (size_t sample = 0; sample < count; ++sample) {
            PlacedMember* const own = placed.data() + sample * fields_.size();
            if (!run.add(*files[sample], numbers_[sample], views[sample], own)) return {};
        }
        uint8_t* const target = block_->reserve(run.size());
        for (size_t sample = 0; sample < count; ++sample) {
            reached_ = sample;
            if (!run.read(sample, target)) return {};
        }
        return Bytes{target, run.size()};
    });
    if (!bytes) return false;
    bytes_ = *bytes;
    members_ = std::move(placed);
    return true;
}

const PlacedMember& ShardRun::member(size_t sample, size_t field) const {
    if (sample >= shards_.size() || field >= fields_.size() || members_.empty())
        throw std::out_of_range("the run has read no such member");
    return members_[sample * fields_.size() + field];
}

template <class Convert>
nb::list ShardRun::column(size_t field, Convert convert) const {
    nb::list values;
    for (size_t sample = 0; sample < shards_.size(); ++sample) values.append(convert(member(sample, field)));
    return values;
}

void ShardRun::bind(nb::module_& module) {
    nb::class_<ShardRun>(module, "ShardRun")
        .def(nb::init<const Numbers&, const Numbers&, std::vector<std::vector<uint32_t>>, size_t>())
        .def_ro("shards", &ShardRun::shards_)
        .def_ro("pages", &ShardRun::pages_)
        .def_prop_ro("reached", [](const ShardRun& self) { return self.reached_.load(); })
        .def("read", &ShardRun::read)
        .def(
            "data",
            [](const ShardRun& self) {
                return nb::ndarray<nb::numpy, const uint8_t>(self.bytes_.data, {self.bytes_.size}, nb::find(self));
            },
            nb::rv_policy::reference)
        .def("image_place",
             [](const ShardRun& self, size_t sample) {
                 const PlacedMember& image = self.member(sample, self.image_);
                 return nb::make_tuple(self.shards_[sample], image.headers, image.data, image.stop);
             })
        .def("values",
             [](const ShardRun& self, size_t field) {
                 return self.column(field, [](const PlacedMember& member) { return member.value; });
             })
        .def("point_bytes",
             [](const ShardRun& self) {
                 return self.column(self.image_, [](const PlacedMember& member) { return member.point_bytes; });
             })
        .def("texts",
             [](const ShardRun& self, size_t field) {
                 return self.column(field, [&](const PlacedMember& member) {
                     const Bytes whole = self.contents(member);
                     const Bytes text = whole.after(whole.starts_with("\xEF\xBB\xBF") ? 3 : 0);
                     return decoded(text.data, text.size, "strict");
                 });
             })
        .def("keys", [](const ShardRun& self) {
            return self.column(self.image_, [&](const PlacedMember& member) {
                const auto key = storage::plain_key(self.bytes_.first(member.data).after(member.headers));
                return key ? decoded(key->data(), key->size(), "surrogateescape") : nb::none();
            });
        });
}

}  // namespace feedline
