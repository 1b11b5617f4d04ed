// A preloaded library that makes some folders as slow as a network file system: each open, stat and read of a file in
// them first sleeps. Python sets the variables below through ctypes. It needs Linux and glibc.
#define _GNU_SOURCE
#undef _FILE_OFFSET_BITS
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { kFolders = 2, kDescriptors = 1 << 16 };

char slow_folder[kFolders][4096];  // Each is an absolute path, or the beginning of one.
long slow_microseconds[kFolders];
long slow_opens[kFolders];
long slow_most_waiting;  // This many threads have been asleep here at one time.

static long waiting;
static char folder_of[kDescriptors];  // This is the folder's number plus one, or zero.

#define REAL(name)                             \
    static __typeof__(name)* real;             \
    if (!real) real = dlsym(RTLD_NEXT, #name);

static int find_folder(const char* path) {
    for (int number = 0; number < kFolders; ++number) {
        const size_t length = strlen(slow_folder[number]);
        if (length != 0 && strncmp(path, slow_folder[number], length) == 0) return number + 1;
    }
    return 0;
}

static void wait_for(int folder) {
    const long delay = folder ? slow_microseconds[folder - 1] : 0;
    if (delay == 0) return;
    const long now = __atomic_add_fetch(&waiting, 1, __ATOMIC_RELAXED);
    if (now > slow_most_waiting) slow_most_waiting = now;
    nanosleep(&(struct timespec){delay / 1000000, delay % 1000000 * 1000}, NULL);
    __atomic_sub_fetch(&waiting, 1, __ATOMIC_RELAXED);
}

static char* slot(int descriptor) {
    static char unused;
    unused = 0;
    return descriptor >= 0 && descriptor < kDescriptors ? &folder_of[descriptor] : &unused;
}

#define SLOW_OPEN(name)                                                                        \
    int name(const char* path, int flags, ...) {                                               \
        REAL(name)                                                                             \
        va_list rest;                                                                          \
        va_start(rest, flags);                                                                 \
        const int mode = flags & (O_CREAT | O_TMPFILE) ? va_arg(rest, int) : 0;                \
        va_end(rest);                                                                          \
        const int folder = find_folder(path);                                                  \
        if (folder) __atomic_add_fetch(&slow_opens[folder - 1], 1, __ATOMIC_RELAXED);          \
        wait_for(folder);                                                                      \
        const int descriptor = real(path, flags, mode);                                        \
        if (descriptor >= 0) *slot(descriptor) = folder;                                       \
        return descriptor;                                                                     \
    }

#define SLOW(type, name, parameters, arguments, folder) \
    type name parameters {                              \
        REAL(name)                                      \
        wait_for(folder);                               \
        return real arguments;                          \
    }

SLOW_OPEN(open)
SLOW_OPEN(open64)
SLOW(ssize_t, read, (int file, void* to, size_t count), (file, to, count), *slot(file))
SLOW(ssize_t, pread, (int file, void* to, size_t count, off_t at), (file, to, count, at), *slot(file))
SLOW(ssize_t, pread64, (int file, void* to, size_t count, off64_t at), (file, to, count, at), *slot(file))
#if __GLIBC_PREREQ(2, 33)
SLOW(int, stat, (const char* path, struct stat* status), (path, status), find_folder(path))
SLOW(int, stat64, (const char* path, struct stat64* status), (path, status), find_folder(path))
#endif

int close(int descriptor) {
    REAL(close)
    *slot(descriptor) = 0;
    return real(descriptor);
}
