// Parallel loops on XLA's own threads, so that no second pool fights it for the cores.
//
// A decode step is hundreds of calls of some microseconds each, and waking a thread takes as long.
// So a helper that has finished one loop waits a moment for the next before it returns to XLA.
// The caller works too, and never waits for a helper that has not begun.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

#include "simd.h"
#include "xla/ffi/api/ffi.h"

namespace paged {

constexpr int kMostThreads = 64;
constexpr std::chrono::microseconds kLinger{50};

inline void pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Each thread starts on a run of its own, which keeps its reads in order, then helps the others.
class Loop {
 public:
  Loop(int64_t tasks, int threads, std::function<void(int64_t)> body)
      : threads_(threads), body_(std::move(body)) {
    for (int i = 0; i < threads; ++i) {
      runs_[i].next.store(tasks * i / threads, std::memory_order_relaxed);
      runs_[i].end = tasks * (i + 1) / threads;
    }
  }

  void work(int first_run) noexcept {
    try {
      for (int i = 0; i < threads_; ++i) {
        Run& run = runs_[(first_run + i) % threads_];
        for (int64_t task; (task = run.next++) < run.end;) body_(task);
      }
    } catch (const std::bad_alloc&) {
      out_of_memory = true;
    }
  }

  std::atomic<int> joined{0};
  std::atomic<bool> out_of_memory{false};

 private:
  struct alignas(kCacheLine) Run {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int threads_;
  const std::function<void(int64_t)> body_;
  Run runs_[kMostThreads];
};

// The helpers of one caller at a time.
class alignas(kCacheLine) Team {
 public:
  // False if another caller has the team.
  bool try_run(Loop& loop, int helpers, xla::ffi::ThreadPool& pool) {
    if (taken_.exchange(true)) return false;
    loop_ = &loop;
    ++round_;
    for (int missing = helpers - helpers_; missing > 0; --missing) {
      ++helpers_;
      pool.Schedule([this] { help(); });
    }
    loop.work(0);
    loop_ = nullptr;
    for (int spins = 0; working_ > 0; ++spins) spins < 1000 ? pause() : std::this_thread::yield();
    taken_ = false;
    return true;
  }

 private:
  void help() {
    using Clock = std::chrono::steady_clock;
    for (bool more = true; more;) {
      const uint64_t seen = round_;
      ++working_;  // From here on the caller waits, so its loop stays alive.
      if (Loop* loop = loop_) loop->work(++loop->joined);
      --working_;
      const auto deadline = Clock::now() + kLinger;
      // Python prepares the next step meanwhile. It had best take this core now, between tasks.
      do std::this_thread::yield();
      while (!(more = round_ != seen) && Clock::now() < deadline);
    }
    --helpers_;
  }

  std::atomic<bool> taken_{false};
  std::atomic<Loop*> loop_{nullptr};
  std::atomic<uint64_t> round_{0};
  std::atomic<int> helpers_{0}, working_{0};
};

inline Team teams[16];  // The devices of a mesh call at the same time.

// Runs body(0) to body(tasks - 1). `work` is about how many multiplications they make in all.
template <typename F>
void parallel_for(xla::ffi::ThreadPool& pool, int64_t tasks, int64_t work, const F& body) {
  constexpr int64_t kWorthAThread = 1 << 15;
  const int threads = std::max<int64_t>(
      std::min<int64_t>({pool.num_threads(), kMostThreads, tasks, work / kWorthAThread}), 1);
  Loop loop(tasks, threads, std::cref(body));
  auto runs = [&](Team& team) { return team.try_run(loop, threads - 1, pool); };
  if (threads == 1 || std::none_of(std::begin(teams), std::end(teams), runs)) loop.work(0);
  if (loop.out_of_memory) throw std::bad_alloc();
}

}  // namespace paged
