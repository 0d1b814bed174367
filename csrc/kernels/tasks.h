// Shares numbered tasks among threads. Neighbouring tasks share an operand, and cores are rarely equally fast.
#pragma once

#include "simd.h"

namespace {

// Two threads work through a run of tasks from its two ends until they meet, and then help with the other runs.
class Tasks {
    struct alignas(64) Run {
        std::atomic<Index> left, front, back;
    };
    Index threads;
    std::vector<Run> runs;

public:
    explicit Tasks(int threads) : threads(threads), runs(pieces(threads, 2)) {}

    void deal(Index count) {
        for (Index first = 0; first < threads; first += 2) {
            Run& run = runs[first / 2];
            Index begin = count * first / threads, end = count * least(first + 2, threads) / threads;
            run.left = end - begin, run.front = begin, run.back = end;
        }
    }

    template <class Body>
    void take(Index thread, Body body) {
        for (std::size_t i = 0; i < runs.size(); ++i) {
            Run& run = runs[(thread / 2 + i) % runs.size()];
            while (run.left-- > 0) body(thread % 2 ? --run.back : run.front++);
        }
    }
};

}  // namespace
