// Reads regular files, and never blocks on a pipe or a device.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>

namespace feedline {

// Packs and reads that are under way may each take this many descriptors, which leaves half to the rest of the program.
inline size_t spare_descriptors() {
    rlimit limit;
    return ::getrlimit(RLIMIT_NOFILE, &limit) == 0 ? limit.rlim_cur / 4 : 0;
}

// This changes when a file is rewritten. The times are in nanoseconds, and wrap around.
struct Stamp {
    int64_t size = 0, written = 0, touched = 0;

    Stamp() = default;
    explicit Stamp(const struct stat& status) : size(status.st_size) {
        const auto nanoseconds = [](timespec time) { return uint64_t(time.tv_sec) * 1000000000 + time.tv_nsec; };
#ifdef __APPLE__
        written = nanoseconds(status.st_mtimespec), touched = nanoseconds(status.st_ctimespec);
#else
        written = nanoseconds(status.st_mtim), touched = nanoseconds(status.st_ctim);
#endif
    }
};

class File {
public:
    explicit File(const std::string& path) {
        if (path.find('\0') != std::string::npos) return;
        descriptor_ = ::open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC | O_NOCTTY);
        struct stat status;
        is_regular_ = descriptor_ >= 0 && ::fstat(descriptor_, &status) == 0 && S_ISREG(status.st_mode);
        if (is_regular_) size_ = status.st_size, stamp_ = Stamp(status);
    }
    File(const File&) = delete;
    File& operator=(const File&) = delete;
    ~File() {
        if (descriptor_ >= 0) ::close(descriptor_);
    }

    bool is_regular() const { return is_regular_; }
    // Returns zero for anything but a readable, regular file.
    size_t size() const { return size_; }
    // This is the file's as it was opened.
    const Stamp& stamp() const { return stamp_; }

    // Tells whether the file has this size and this time of its last change, in nanoseconds, right now.
    bool is_version(size_t size, int64_t changed) const {
        struct stat status;
        if (::fstat(descriptor_, &status) != 0) return false;
        const Stamp now(status);
        return size_t(now.size) == size && now.written == changed;
    }

    // Returns false unless all `count` bytes arrive.
    bool read(size_t offset, size_t count, void* target) const {
        if (offset > size_ || count > size_ - offset) return false;
        for (size_t filled = 0; filled < count;) {
            const ssize_t got =
                ::pread(descriptor_, static_cast<uint8_t*>(target) + filled, count - filled, offset + filled);
            if (got < 0 && errno == EINTR) continue;
            if (got <= 0) return false;
            filled += got;
        }
        return true;
    }

private:
    int descriptor_ = -1;
    bool is_regular_ = false;
    size_t size_ = 0;
    Stamp stamp_;
};

}  // namespace feedline
