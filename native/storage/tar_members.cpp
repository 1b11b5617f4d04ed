#include "storage/tar_members.h"

#include <array>

#include "file.h"

namespace feedline::storage {
namespace {

// These repeat sources/tars/format.py.
constexpr size_t kTarBlock = 512, kCheckedBytes = 1024;
constexpr size_t kBoundsStart = 4, kMembersStart = kBoundsStart + 4 * (kPageSamples + 1);

struct __attribute__((packed)) IndexedMember {
    uint64_t start, size;
    int64_t value;
    uint32_t header_bytes, code, checksum, rest_sum, point_bytes;
    uint8_t is_sparse;

    size_t data() const { return start + header_bytes; }
    size_t stop() const { return data() + round_up<size_t>(size, kTarBlock); }
};

constexpr auto kCrcTables = [] {
    std::array<std::array<uint32_t, 256>, 8> tables{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
        uint32_t crc = byte;
        for (auto& table : tables) {
            for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320 : 0);
            table[byte] = crc;
        }
    }
    return tables;
}();

// Gives zlib's CRC-32. Here and below, the bytes are a whole number of 64-bit words.
uint32_t crc_of_words(const uint8_t* first, const uint8_t* stop) {
    uint32_t crc = ~0u;
    for (; first < stop; first += 8) {
        const uint64_t eight = load<uint64_t>(first) ^ crc;
        crc = 0;
        for (int byte = 0; byte < 8; ++byte) crc ^= kCrcTables[7 - byte][eight >> 8 * byte & 255];
    }
    return ~crc;
}

uint32_t folded_sum(const uint8_t* first, const uint8_t* stop) {
    uint64_t total = 0;
    for (; first < stop; first += 8) total += load<uint64_t>(first);
    return uint32_t(total ^ total >> 32);
}

// Returns none if the page is unsound, or if a member ends past the shard's end.
std::vector<IndexedMember> members_in(Bytes page, size_t sample, size_t end) {
    if (page.size < kMembersStart) return {};
    const auto [first, stop] = load<std::array<uint32_t, 2>>(page.data + kBoundsStart + 4 * sample);
    if (kMembersStart + stop * sizeof(IndexedMember) > page.size) return {};
    std::vector<IndexedMember> members;
    for (size_t number = first; number < stop; ++number) {
        const auto member = load<IndexedMember>(page.data + kMembersStart + number * sizeof(IndexedMember));
        if (member.start > end || member.size > end || member.stop() > end) return {};
        members.push_back(member);
    }
    return members;
}

const IndexedMember* first_with(const std::vector<uint32_t>& codes, const std::vector<IndexedMember>& members) {
    for (const uint32_t code : codes) {
        for (auto member = members.rbegin(); member != members.rend(); ++member) {
            if (member->code == code) return &*member;
        }
    }
    return nullptr;
}

std::string_view text_in(Bytes bytes) {
    return {reinterpret_cast<const char*>(bytes.data), bytes.size};
}

std::string up_to_zero(std::string_view text) {
    return std::string(text.substr(0, text.find('\0')));
}

std::optional<std::string> plain_name(Bytes headers) {
    // Many writers put a block of PAX records before each header, only to give its time more precisely.
    if (headers.size == 3 * kTarBlock && headers[156] == 'x') {
        const std::string_view records = text_in(headers.after(kTarBlock).first(kTarBlock));
        if (records.find("path=") != records.npos || records.find("GNU.sparse.") != records.npos) return {};
        headers = headers.after(2 * kTarBlock);
    }
    if (headers.size != kTarBlock) return {};
    const std::string_view block = text_in(headers);
    const std::string name = up_to_zero(block.substr(0, 100));
    const bool has_prefix = block.substr(257, 6) == std::string_view("ustar\0", 6) && block[345] != 0;
    return has_prefix ? up_to_zero(block.substr(345, 155)) + "/" + name : name;
}

}  // namespace

bool TarRun::add(const Shard& shard, size_t number, Bytes page, PlacedMember* placed) {
    if (shard.end >> 62) return false;  // Below this, no sum of offsets overflows.
    const std::vector<IndexedMember> present = members_in(page, number % kPageSamples, shard.end);
    Sample sample{&shard, number + 1 == shard.samples, {}, {}};
    std::vector<const IndexedMember*> chosen;
    std::vector<std::pair<size_t, size_t>> wanted;
    for (const std::vector<uint32_t>& codes : fields_) {
        const IndexedMember* const member = chosen.emplace_back(first_with(codes, present));
        if (!member || member->is_sparse || member->size > largest_member_ || member->header_bytes % kTarBlock)
            return false;
        wanted.emplace_back(size_t(member->start), member->stop());
    }
    if (sample.is_last) wanted.emplace_back(shard.end, shard.end + kTarBlock);
    std::sort(wanted.begin(), wanted.end());
    for (const auto& [start, stop] : wanted) {
        if (sample.ranges.empty() || start > sample.ranges.back().stop + longest_gap_)
            sample.ranges.push_back({start, start, size_});
        Range& range = sample.ranges.back();
        range.stop = std::max(range.stop, stop);
        size_ = range.place + (range.stop - range.start);
    }
    for (const IndexedMember* const member : chosen) {
        const auto is_before = [&](const Range& range) { return range.start <= member->start; };
        const Range& range = *std::find_if(sample.ranges.rbegin(), sample.ranges.rend(), is_before);
        const size_t start = range.place + (member->start - range.start), data = start + member->header_bytes;
        sample.checks.push_back(
            {start, data, data + (member->stop() - member->data()), member->checksum, member->rest_sum});
        *placed++ = {int64_t(start), int64_t(data), int64_t(data + member->size), member->value, member->point_bytes};
    }
    samples_.push_back(std::move(sample));
    return true;
}

bool TarRun::read(size_t number, uint8_t* bytes) const {
    const Sample& sample = samples_[number];
    const File file(sample.shard->path);
    uint8_t* end = bytes;
    for (const Range& range : sample.ranges) {
        if (!file.read(range.start, range.stop - range.start, bytes + range.place)) return false;
        end = bytes + range.place + (range.stop - range.start);
    }
    // Checking last also notices a write during the read.
    if (!file.is_version(sample.shard->size, sample.shard->changed)) return false;
    if (sample.is_last && std::any_of(end - kTarBlock, end, [](uint8_t byte) { return byte != 0; })) return false;
    return std::all_of(sample.checks.begin(), sample.checks.end(), [&](const Check& check) {
        const uint8_t* const split = bytes + std::min(check.stop, check.data + kCheckedBytes);
        return crc_of_words(bytes + check.start, split) == check.checksum &&
               (sample.shard->is_original || folded_sum(split, bytes + check.stop) == check.rest_sum);
    });
}

std::optional<std::string> plain_key(Bytes headers) {
    const std::optional<std::string> name = plain_name(headers);
    if (!name || name->compare(0, 2, "__") == 0) return {};  // Such a name may be metadata.
    const size_t slash = name->rfind('/'), base = slash == name->npos ? 0 : slash + 1, dot = name->find('.', base);
    if (dot == name->npos || dot == base) return {};
    return name->substr(0, dot);
}

}  // namespace feedline::storage
