// Reads local files ahead of their use, on threads that never need the GIL and whose number follows the latency.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "seek/catalogue.h"

namespace feedline::storage {

struct Request {
    struct Part {
        size_t start, stop;
        size_t file_size;  // The file must still have this size and this time of its last change.
        int64_t changed;
    };

    // A part with this `file_size` asks for the file's `Stamp`. Unless the part is empty, the whole file follows it.
    static constexpr size_t kStamped = SIZE_MAX;

    bool is_stamped() const { return part && part->file_size == kStamped; }
    bool is_only_stamp() const { return is_stamped() && part->start == part->stop; }

    std::string path;
    std::optional<Part> part;  // Without one, the whole file is read.
    // If there are packs, the entry of the JPEG at these offsets within the bytes is preloaded from them.
    std::shared_ptr<seek::Packs> packs;
    size_t jpeg_start = 0, jpeg_size = SIZE_MAX;
};

struct Contents {
    std::unique_ptr<uint8_t[]> data;  // This is null if the caller must read the bytes itself.
    size_t size = 0;
};

// Only the pool touches one of these.
struct Read {
    enum class State { kWaiting, kStarted, kFinished, kGone };

    Request request;
    State state = State::kWaiting;
    Contents contents;
    size_t held_bytes = 0;
    bool has_met_lock = false;  // If so, its time includes a wait for another thread.
};

// Reads start in the order in which they were added. A read that fails reports nothing, because its caller then reads
// the file itself and meets the error in its own turn. The threads are detached, since a stalled one cannot be joined.
class ReadPool : public std::enable_shared_from_this<ReadPool> {
public:
    // `consumers` threads will take the bytes. About `budget` bytes are held for them, and never over twice as many.
    ReadPool(size_t consumers, size_t budget) : consumers_(consumers), budget_(budget) {}

    void add(const std::vector<std::shared_ptr<Read>>& reads);
    // Hands the bytes over, once. Returns nothing if the read is still under way after `seconds`.
    std::optional<Contents> take(Read& read, double seconds);
    void discard(const std::vector<std::shared_ptr<Read>>& reads);
    // Lets the threads end as soon as they are idle.
    void close();

    // Tells whether reading ahead pays, which it is taken to do until a read has been timed.
    bool is_slow();
    // Returns how many reads should be under way at once.
    size_t concurrency();
    // Returns the mean time that recent reads spent waiting, in seconds.
    double latency();

    // A forked child has none of the threads, and one of them may have held the lock.
    bool is_inherited() const { return ::getpid() != process_; }

private:
    void serve();
    Contents perform(Read& read);
    bool resize(Read& read, size_t size);
    // The caller of these holds the lock.
    void dispatch();
    bool start_thread();
    void hold(Read& read, size_t size);
    void note_latency(double seconds);

    const size_t consumers_, budget_;
    const pid_t process_ = ::getpid();
    std::mutex mutex_;
    std::condition_variable has_work_, has_finished_;
    std::deque<std::shared_ptr<Read>> waiting_, started_;
    size_t threads_ = 0, under_way_ = 0, held_bytes_ = 0, usual_bytes_ = 0;
    size_t concurrency_ = 8, timed_reads_ = 0;
    double latency_ = 0;
    bool is_slow_ = true, is_closed_ = false;
};

}  // namespace feedline::storage
