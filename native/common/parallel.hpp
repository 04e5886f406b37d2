// Threads over chunks. Callers fix the chunks and merge them in order, so no result depends on the thread count.
#pragma once
#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

#include "common/binding.hpp"
#include "common/openmp.hpp"
#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace ulprit {

inline std::atomic<int> thread_limit{1};

// Turns flush-to-zero off for a scope: the host program may have turned it on.
class KeepSubnormals {
#if defined(__x86_64__)
    static constexpr unsigned kFlush = 0x8040;  // FTZ and DAZ in MXCSR
    const unsigned saved_ = _mm_getcsr();
    static void set(unsigned state) { _mm_setcsr(state); }
#elif defined(__aarch64__)
    static constexpr std::uint64_t kFlush = 1u << 24;  // FZ in FPCR
    const std::uint64_t saved_ = [] {
        std::uint64_t state;
        asm volatile("mrs %0, fpcr" : "=r"(state));
        return state;
    }();
    static void set(std::uint64_t state) { asm volatile("msr fpcr, %0" : : "r"(state)); }
#else
    static constexpr unsigned kFlush = 0;
    const unsigned saved_ = 0;
    static void set(unsigned) {}
#endif
   public:
    KeepSubnormals() {
        if (saved_ & kFlush) set(saved_ & ~kFlush);
    }
    KeepSubnormals(const KeepSubnormals&) = delete;
    ~KeepSubnormals() {
        if (saved_ & kFlush) set(saved_);
    }
};

template <class Work>
void in_new_threads(Index wanted, const Work& work) {
    std::vector<std::thread> threads;
    threads.reserve(wanted - 1);
    try {
        for (Index i = 1; i < wanted; ++i) threads.emplace_back(work);
    } catch (const std::system_error&) {  // no more threads to be had: those that started do the work
    }
    work();
    for (auto& thread : threads) thread.join();
}

// Calls body(chunk) once for each chunk in [0, chunks). Our own threads live for one call, which keeps
// fork() safe; starting one costs about 50 us, so one is added only for every `chunks_per_thread` chunks.
template <class Body>
void parallel_for(Index chunks, Index chunks_per_thread, const Body& body) {
    std::atomic<Index> next{0};
    std::atomic<bool> failed{false};
    std::exception_ptr failure;
    const auto work = [&] {
        KeepSubnormals guard;
        try {
            for (Index chunk; (chunk = next.fetch_add(1, std::memory_order_relaxed)) < chunks;) body(chunk);
        } catch (...) {
            if (!failed.exchange(true)) failure = std::current_exception();
        }
    };
    const auto wanted = [&](Index least) { return std::min<Index>(thread_limit, chunks / least); };
    // The host's threads are awake, so less work repays them.
    if (const Index many = wanted(std::max<Index>(chunks_per_thread / 4, 1)); many < 2 || !HostTeam::run(many, work))
        in_new_threads(std::max<Index>(wanted(chunks_per_thread), 1), work);
    if (failure) std::rethrow_exception(failure);
}

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }

}  // namespace ulprit
