// Parallel loops on torch's own OpenMP threads. A second pool would compete with those, which spin between operators.
#pragma once

#include "vectors.h"

// Two entry points of the OpenMP runtime that torch has loaded. GNU's, LLVM's and Intel's runtimes all have them.
struct OpenMP {
    void (*parallel)(void (*body)(void*), void* data, unsigned threads, unsigned flags);
    int (*max_threads)();
};
extern OpenMP openmp;

// Returns how many threads to use for this much work, counted in multiplications of a matrix product.
inline Index threads_for(Index work) {
    constexpr Index kWorthSharing = 1 << 18;
    return work < kWorthSharing ? 1 : openmp.max_threads();
}

// Calls task(i) for each i below count. Threads take tasks in no fixed order, so no result may depend on it.
template <class Task>
void parallel_for(Index count, Index threads, Task task) {
    struct Loop {
        Task& task;
        Index count, next;
    } loop{task, count, 0};
    auto work = [](void* data) {
        Loop& loop = *static_cast<Loop*>(data);
        for (Index i; (i = __atomic_fetch_add(&loop.next, 1, __ATOMIC_RELAXED)) < loop.count;) loop.task(i);
    };
    // The team is always whole, as the runtime would end the threads that a smaller one leaves out.
    threads > 1 && count > 1 ? openmp.parallel(work, &loop, 0, 0) : work(&loop);
}

// Calls body(row) for each row of a tensor, in a loop that does a few operations per value.
template <class Body>
void for_each_row(Index rows, Index width, Body body) {
    constexpr Index kWorkPerValue = 16;
    Index threads = threads_for(kWorkPerValue * rows * width), parts = min(rows, threads);
    parallel_for(parts, threads, [&](Index part) {
        for (Index row = rows * part / parts; row < rows * (part + 1) / parts; row++) body(row);
    });
}
