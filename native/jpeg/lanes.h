// Reads several parts of a scan in step. One reader spends most of its time waiting for the previous symbol's lookup;
// independent ones fill those gaps.
#pragma once

#include <array>
#include <cstdint>

#include "cpu.h"

namespace feedline::jpeg {

constexpr int kLanes = 4;

// Holds all that a reader needs to start at an MCU.
struct SeekPoint {
    uint32_t bit;
    std::array<uint16_t, 3> dc;  // These are the components' DC predictors.
};

template <class Job, int Live>
FEEDLINE_INLINE int advance_lanes(Job& job) {
    return job.template advance<Live>();
}

// A job has an array `lanes` and:
//   start(lane)      gives the lane new work, or returns false when there is none left;
//   advance<Live>()  runs the first lanes until one of them stops, and returns its number;
//   resume(lane)     deals with that stop, and returns false when the lane's work is over.
template <class Job, int Live = kLanes>
void run_started_lanes(Job& job, int live) {
    while (live == Live) {
        auto& lane = job.lanes[dispatch<advance_lanes<Job, Live>>(job)];
        if (!job.resume(lane) && !job.start(lane)) lane = job.lanes[--live];
    }
    if constexpr (Live > 1) run_started_lanes<Job, Live - 1>(job, live);
}

template <class Job>
void run_lanes(Job& job) {
    int live = 0;
    while (live < kLanes && job.start(job.lanes[live])) ++live;
    run_started_lanes(job, live);
}

}  // namespace feedline::jpeg
