// Shares numbered tasks among threads.
#pragma once

namespace {

// Each thread works through its own run of tasks, then helps with the others': cores are rarely equally fast.
class Tasks {
    struct alignas(64) Run {
        std::atomic<Index> next;
        Index end;
    };
    std::vector<Run> runs;

public:
    explicit Tasks(int threads) : runs(threads) {}

    void deal(Index count) {
        for (std::size_t i = 0; i < runs.size(); ++i)
            runs[i].next = count * i / runs.size(), runs[i].end = count * (i + 1) / runs.size();
    }

    template <class Body>
    void take(Index thread, Body body) {
        for (std::size_t i = 0; i < runs.size(); ++i) {
            Run& run = runs[(thread + i) % runs.size()];
            for (Index task; (task = run.next++) < run.end;) body(task);
        }
    }
};

}  // namespace
