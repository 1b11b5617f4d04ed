#include "storage/read_pool.h"

#include <pthread.h>
#include <signal.h>

#include <chrono>
#include <cstdio>
#include <utility>

#include "file.h"

namespace feedline::storage {
namespace {

using Seconds = std::chrono::duration<double>;
using State = Read::State;

// Beside the decoding of a larger file, the wait for it is short.
constexpr size_t kLargestRead = 16 << 20;
constexpr size_t kMostThreads = 256, kStackBytes = 512 << 10;
// A consumer takes a file no more often than this, so `latency / kSecondsPerFile` reads under way keep it busy.
constexpr double kSecondsPerFile = 250e-6;
// An image that needs only its stamp is not decoded, so its consumer comes back this many times as often.
constexpr double kStampsPerFile = 4;
constexpr double kSlowLatency = 100e-6, kFastLatency = 40e-6;
constexpr size_t kReadsAveraged = 16;
// On fast storage no wait counts for more than this, so that a single one does not make it slow.
constexpr double kLongestHiccup = 1e-3;
constexpr Seconds kIdleLife{1};

// Returns how often the calling thread, or its process, has gone to sleep.
long sleeps(int who) {
    rusage usage{};
    ::getrusage(who, &usage);
    return usage.ru_nvcsw;
}

// Returns how long this thread has waited for a core so far, or zero if the kernel does not say.
double seconds_queued() {
    char text[96] = {};
    const int descriptor = ::open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return 0;
    const bool is_read = ::read(descriptor, text, sizeof text - 1) > 0;
    ::close(descriptor);
    unsigned long long nanoseconds = 0;
    if (is_read) std::sscanf(text, "%*s %llu", &nanoseconds);
    return nanoseconds * 1e-9;
}

// Measures how long this thread sleeps. Time in which it only waits for a core says nothing about the storage.
class SleepTimer {
public:
    double seconds() const {
        const double off_core = seconds_off_core() - off_core_;
        // Some sandboxes count no sleeps at all.
        static const bool are_sleeps_counted = sleeps(RUSAGE_SELF) != 0;
        if (are_sleeps_counted && sleeps(kThread) == sleeps_) return 0;
        return std::max(off_core - (seconds_queued() - queued_), 0.0);
    }

private:
#ifdef RUSAGE_THREAD
    static constexpr int kThread = RUSAGE_THREAD;
#else
    static constexpr int kThread = RUSAGE_SELF;
#endif

    static double time_on(clockid_t clock) {
        timespec time{};
        ::clock_gettime(clock, &time);
        return time.tv_sec + time.tv_nsec * 1e-9;
    }
    static double seconds_off_core() { return time_on(CLOCK_MONOTONIC) - time_on(CLOCK_THREAD_CPUTIME_ID); }

    // The queue's time is taken around the other, so that a preemption between the two never looks like sleep.
    const double queued_ = seconds_queued();
    const long sleeps_ = sleeps(kThread);
    const double off_core_ = seconds_off_core();
};

}  // namespace

void ReadPool::add(const std::vector<std::shared_ptr<Read>>& reads) {
    if (is_inherited()) return;
    const std::lock_guard lock(mutex_);
    waiting_.insert(waiting_.end(), reads.begin(), reads.end());
    dispatch();
}

std::optional<Contents> ReadPool::take(Read& read, double seconds) {
    std::unique_lock lock(mutex_);
    const auto is_settled = [&] { return read.state != State::kStarted; };
    if (!is_settled() && (seconds == 0 || !has_finished_.wait_for(lock, Seconds(seconds), is_settled))) return {};
    // A read that has not started is left to the caller, so a full budget cannot cause a deadlock.
    read.state = State::kGone;
    hold(read, 0);
    dispatch();
    return std::exchange(read.contents, {});
}

void ReadPool::discard(const std::vector<std::shared_ptr<Read>>& reads) {
    const std::lock_guard lock(mutex_);
    for (const auto& read : reads) {
        // The thread of a read that is under way gives its bytes back when it finds it gone.
        if (std::exchange(read->state, State::kGone) == State::kFinished) hold(*read, 0);
        read->contents = {};
    }
    dispatch();
}

void ReadPool::close() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    has_work_.notify_all();
}

bool ReadPool::is_slow() {
    if (is_inherited()) return false;
    const std::lock_guard lock(mutex_);
    return is_slow_;
}

size_t ReadPool::concurrency() {
    if (is_inherited()) return 0;
    const std::lock_guard lock(mutex_);
    return concurrency_;
}

double ReadPool::latency() {
    const std::lock_guard lock(mutex_);
    return latency_;
}

void ReadPool::dispatch() {
    for (; !waiting_.empty() && !is_closed_; waiting_.pop_front()) {
        Read& read = *waiting_.front();
        if (read.state == State::kGone) continue;
        if (under_way_ >= concurrency_ || held_bytes_ >= budget_) break;
        if (under_way_ == threads_ && !start_thread()) break;
        read.state = State::kStarted;
        hold(read, usual_bytes_);
        ++under_way_;
        started_.push_back(waiting_.front());
        has_work_.notify_one();
    }
}

bool ReadPool::start_thread() {
    using Owner = std::shared_ptr<ReadPool>;
    const auto run = [](void* argument) -> void* {
        const std::unique_ptr<Owner> owner(static_cast<Owner*>(argument));
#ifdef __linux__
        ::pthread_setname_np(::pthread_self(), "feedline-read");
#endif
        (*owner)->serve();
        return nullptr;
    };
    auto owner = std::make_unique<Owner>(shared_from_this());
    pthread_attr_t attributes;
    ::pthread_attr_init(&attributes);
    ::pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    ::pthread_attr_setstacksize(&attributes, kStackBytes);
    // The thread inherits this mask, so Ctrl-C goes to a thread that Python knows.
    sigset_t all, before;
    sigfillset(&all);
    ::pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    const bool has_started = ::pthread_create(&thread, &attributes, run, owner.get()) == 0;
    ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
    ::pthread_attr_destroy(&attributes);
    if (!has_started) return false;
    owner.release();
    ++threads_;
    return true;
}

void ReadPool::serve() {
    std::unique_lock lock(mutex_);
    while (has_work_.wait_for(lock, kIdleLife, [&] { return !started_.empty() || is_closed_; }) && !started_.empty()) {
        const std::shared_ptr<Read> read = std::move(started_.front());
        started_.pop_front();
        lock.unlock();
        const SleepTimer timer;
        Contents contents = perform(*read);
        const double seconds = timer.seconds();
        read->request.packs.reset();  // This may close files, which must not happen under the lock.
        lock.lock();
        if (!read->has_met_lock) note_latency(read->request.is_only_stamp() ? kStampsPerFile * seconds : seconds);
        --under_way_;
        if (read->state == State::kGone || !contents.data) hold(*read, 0);
        if (read->state == State::kStarted) {
            read->state = State::kFinished;
            read->contents = std::move(contents);
            has_finished_.notify_all();
        }
        dispatch();
        if (threads_ > 2 * concurrency_ && threads_ > under_way_) break;
    }
    --threads_;
}

Contents ReadPool::perform(Read& read) try {
    const Request& request = read.request;
    if (request.is_only_stamp()) {
        struct stat status;
        if (::stat(request.path.c_str(), &status) != 0 || !resize(read, sizeof(Stamp))) return {};
        Contents contents{std::unique_ptr<uint8_t[]>(new uint8_t[sizeof(Stamp)]), sizeof(Stamp)};
        store(contents.data.get(), Stamp(status));
        return contents;
    }
    const Request::Part* const part = request.part && !request.is_stamped() ? &*request.part : nullptr;
    const File file(request.path);
    const size_t size = part ? part->stop - part->start : file.size(), lead = request.is_stamped() ? sizeof(Stamp) : 0;
    // An empty size may be that of a file that is made as it is read.
    if (!file.is_regular() || size == 0 || size > kLargestRead || !resize(read, size)) return {};
    Contents contents{std::unique_ptr<uint8_t[]>(new uint8_t[lead + size]), lead + size};
    uint8_t* const bytes = contents.data.get() + lead;
    if (request.is_stamped()) store(contents.data.get(), file.stamp());
    if (!file.read(part ? part->start : 0, size, bytes)) return {};
    if (part && !file.is_version(part->file_size, part->changed)) return {};
    if (request.packs) request.packs->preload(Bytes{bytes, size}.after(request.jpeg_start).first(request.jpeg_size));
    return contents;
} catch (const std::bad_alloc&) {
    return {};
}

// Replaces the guess at a read's size, and tells whether there is room for it.
bool ReadPool::resize(Read& read, size_t size) {
    read.has_met_lock = !mutex_.try_lock();
    if (read.has_met_lock) mutex_.lock();
    const std::lock_guard lock(mutex_, std::adopt_lock);
    usual_bytes_ = usual_bytes_ == 0 ? size : (7 * usual_bytes_ + size) / 8;
    if (held_bytes_ - read.held_bytes + size > 2 * budget_) return false;
    hold(read, size);
    return true;
}

void ReadPool::hold(Read& read, size_t size) {
    held_bytes_ += size - std::exchange(read.held_bytes, size);
}

void ReadPool::note_latency(double seconds) {
    if (!is_slow_) seconds = std::min(seconds, kLongestHiccup);
    latency_ += (seconds - latency_) / std::min(++timed_reads_, kReadsAveraged);
    is_slow_ = latency_ > (is_slow_ ? kFastLatency : kSlowLatency);
    static const size_t most = std::clamp<size_t>(spare_descriptors(), 1, kMostThreads);
    concurrency_ = std::min(size_t(consumers_ * latency_ / kSecondsPerFile) + 2, most);
}

}  // namespace feedline::storage
