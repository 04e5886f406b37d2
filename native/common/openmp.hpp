// The OpenMP threads of the host program. After each op of PyTorch they spin for milliseconds, and a thread of
// our own would share a core with one of them.
#pragma once
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

namespace ulprit {

class HostTeam {
   public:
    // For work on PyTorch's tensors, which its own ops would give to these threads too.
    static bool join() {
        if (!joined_ && watches_forks_) {
            size_ = reinterpret_cast<Size>(dlsym(RTLD_DEFAULT, "omp_get_max_threads"));
            start_ = reinterpret_cast<Start>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
            joined_ = size_ && start_;
        }
        return joined_;
    }

    // Calls `work` in up to `wanted` of its threads, if it has so many. All of them wake, since a smaller team
    // would end the others.
    template <class Work>
    static bool run(long wanted, const Work& work) {
        if (!joined_ || size_.load()() < wanted) return false;
        struct Job {
            const Work& work;
            std::atomic<long> places;
        } job{work, {wanted}};
        const auto member = [](void* given) {
            if (Job& job = *static_cast<Job*>(given); job.places-- > 0) job.work();
        };
        start_.load()(member, &job, 0, 0);
        return true;
    }

   private:
    using Size = int (*)();
    using Start = void (*)(void (*)(void*), void*, unsigned, unsigned);
    static inline std::atomic<Size> size_{nullptr};
    static inline std::atomic<Start> start_{nullptr};
    static inline std::atomic<bool> joined_{false};
    // A forked child has lost the threads, and would wait for them for ever.
    static void leave() { joined_ = watches_forks_ = false; }
    static inline std::atomic<bool> watches_forks_{pthread_atfork(nullptr, nullptr, leave) == 0};
};

}  // namespace ulprit
