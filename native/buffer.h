// Defines views of bytes, and scratch memory that is reused from sample to sample.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <string_view>

namespace feedline {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8);

struct Bytes {
    const uint8_t* data = nullptr;
    size_t size = 0;

    uint8_t operator[](size_t index) const { return data[index]; }
    // Both results are cut short at the end of this view.
    Bytes first(size_t count) const { return {data, std::min(count, size)}; }
    Bytes after(size_t count) const { return {data + std::min(count, size), size - std::min(count, size)}; }

    bool starts_with(std::string_view text) const {
        return size >= text.size() && std::memcmp(data, text.data(), text.size()) == 0;
    }
};

template <class T>
T load(const void* source) {
    T value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

template <class T>
void store(void* target, T value) {
    std::memcpy(target, &value, sizeof value);
}

template <class T>
constexpr T divide_up(T value, T divisor) {
    return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, T multiple) {
    return divide_up(value, multiple) * multiple;
}

// Vector code may touch this many bytes past the end of a Buffer, and so needs no scalar tail.
constexpr size_t kSlack = 64;

// Holds uninitialised, aligned memory for trivial values.
template <class T>
class Buffer {
public:
    // Makes room for `count` values. What was there before is lost.
    T* reserve(size_t count) {
        const size_t needed = count * sizeof(T) + kSlack;
        if (needed > capacity_ || capacity_ > std::max(kAlwaysKept, needed * kWasteAllowed)) {
            capacity_ = 0;
            memory_.reset();
            memory_.reset(static_cast<T*>(::operator new(needed, kAlignment)));
            capacity_ = needed;
        }
        return data();
    }

    T* data() const { return memory_.get(); }

private:
#if defined(__SANITIZE_ADDRESS__) || defined(FEEDLINE_EXACT_BUFFERS)
    // Room left over from a larger image would hide an overrun.
    static constexpr size_t kAlwaysKept = 0, kWasteAllowed = 1;
#else
    // One huge image must not hold its memory for the rest of the run.
    static constexpr size_t kAlwaysKept = 8 << 20, kWasteAllowed = 16;
#endif
    static constexpr std::align_val_t kAlignment{64};

    struct Release {
        void operator()(T* memory) const { ::operator delete(memory, kAlignment); }
    };

    std::unique_ptr<T, Release> memory_;
    size_t capacity_ = 0;
};

}  // namespace feedline
