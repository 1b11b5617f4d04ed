// Holds the members of a run of samples from local shards, so that Python needs no object for each of them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <atomic>
#include <memory>

#include "storage/tar_members.h"

namespace feedline {

class ShardRun {
public:
    using Numbers = nanobind::ndarray<const int64_t, nanobind::ndim<1>, nanobind::c_contig, nanobind::device::cpu>;

    ShardRun(const Numbers& starts, const Numbers& indices, std::vector<std::vector<uint32_t>> fields, size_t image);

    bool read(const std::vector<storage::Shard*>& files, const std::vector<nanobind::bytes>& pages,
              size_t largest_member, size_t longest_gap);
    // This needs no GIL.
    Bytes image(size_t sample) const { return contents(member(sample, image_)); }

    static void bind(nanobind::module_& module);

private:
    const storage::PlacedMember& member(size_t sample, size_t field) const;
    Bytes contents(const storage::PlacedMember& member) const { return bytes_.first(member.stop).after(member.data); }
    template <class Convert>
    nanobind::list column(size_t field, Convert convert) const;

    const std::vector<std::vector<uint32_t>> fields_;
    const size_t image_;
    std::vector<size_t> shards_, numbers_, pages_;
    std::atomic<size_t> reached_{0};
    std::shared_ptr<Buffer<uint8_t>> block_;
    Bytes bytes_;
    std::vector<storage::PlacedMember> members_;  // This is empty until all are read and checked.
};

}  // namespace feedline
