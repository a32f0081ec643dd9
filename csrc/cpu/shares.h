// Shares numbered items of work among the threads of a parallel region.
#pragma once

#include <omp.h>

#include <atomic>
#include <vector>

#include "common.h"

namespace volley {

// Each thread has a run of items, so that what it prefetches is what it reads next. Once that is done
// it takes from the others' runs, so a thread that was preempted holds nothing up.
class Shares {
 public:
  explicit Shares(int64_t count) : runs_(omp_get_max_threads()) {
    for (size_t t = 0; t < runs_.size(); ++t) {
      runs_[t].next.store(count * t / runs_.size(), std::memory_order_relaxed);
      runs_[t].end = count * (t + 1) / runs_.size();
    }
  }

  // Calls `body` with each item that falls to the calling thread.
  template <class Body>
  VOLLEY_INLINE void take(Body body) {
    for (size_t turn = 0; turn < runs_.size(); ++turn) {
      Run& run = runs_[(omp_get_thread_num() + turn) % runs_.size()];
      for (int64_t item; run.next < run.end && (item = run.next++) < run.end;) body(item);
    }
  }

 private:
  struct alignas(kCacheLine) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Run> runs_;
};

}  // namespace volley
