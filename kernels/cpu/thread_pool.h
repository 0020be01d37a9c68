// Threads that share out independent tasks. Which thread runs a task never changes its result.
//
// The server's other processes want the same cores, which is why this is not OpenMP: a job never waits for a thread
// that has not joined it, a slow thread's tasks go to the others, and all spinning is bounded.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "float_mode.h"
#include "prefetch.h"

namespace ISA {

// Waits for a condition on atomics: spinning at first, then asleep.
class Signal {
 public:
  template <class Condition>
  void wait(Condition holds) {
    auto deadline = std::chrono::steady_clock::now() + SPIN;
    do {
      for (int i = 0; i < 32; i++) {
        if (holds()) return;
#if defined(__x86_64__)
        _mm_pause();
#elif defined(__aarch64__)
        asm volatile("isb");  // since YIELD does not pause
#endif
      }
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    sleepers_++;
    woken_.wait(lock, holds);
    sleepers_--;
  }

  void notify() {
    if (sleepers_ == 0) return;
    // Passing through the lock means that no sleeper is between its last check and its sleep.
    mutex_.lock();
    mutex_.unlock();
    woken_.notify_all();
  }

 private:
  static constexpr std::chrono::microseconds SPIN{100};  // outlasts the gap between two kernels of one step
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable woken_;
};

// Memory that a thread fetches into its L2 cache while it waits.
struct ReadAhead {
  static constexpr size_t BYTES = 256 << 10, ROUNDS = BYTES / Prefetch::BYTES;
  Prefetch prefetch;
  size_t rounds = 0;  // that are left

  ReadAhead() = default;
  explicit ReadAhead(const char* start) : prefetch(start, BYTES, ROUNDS), rounds(ROUNDS) {}

  void step() {
    if (rounds == 0) return;
    rounds--;
    for (size_t line = 0; line < Prefetch::LINES; line++) prefetch.fetch(line);
  }
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads) : shares_(threads) {
    for (int self = 1; self < threads; self++) workers_.emplace_back([this, self] { serve(self); });
  }

  ~ThreadPool() {
    stopping_ = true;
    opened_.notify();
    for (auto& worker : workers_) worker.join();
  }

  int threads() const { return shares_.size(); }

  // A thread begins with a run of consecutive tasks, so that it streams through memory and its prefetches are of use.
  int first_task(int thread, int count) const { return int64_t(count) * thread / threads(); }
  int owner(int task, int count) const { return (int64_t(task + 1) * threads() - 1) / count; }

  // What this thread will most likely read after the next job. It fetches that while the caller is busy elsewhere.
  void read_ahead(int thread, const char* start) { shares_[thread].ahead = ReadAhead(start); }

  // Runs task(0) .. task(count - 1) and returns when all are done. One caller at a time; tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    if (count <= 1 || workers_.empty()) {
      for (int i = 0; i < count; i++) task(i);
      return;
    }
    for (int t = 0; t < threads(); t++)
      shares_[t].left.store({first_task(t, count), first_task(t + 1, count)}, std::memory_order_relaxed);
    task_ = &task;
    call_ = [](const void* erased, int i) { (*static_cast<const Task*>(erased))(i); };
    phase_++;
    opened_.notify();
    work(0);
    phase_++;
    left_.wait([&] { return joined_ == 0; });
  }

 private:
  struct alignas(8) Range {
    int first, end;
  };
  struct alignas(64) Share {
    std::atomic<Range> left;
    ReadAhead ahead;

    // A task, or -1. Other threads take from the end, which leaves the owner's run of tasks unbroken.
    int take(bool own) {
      for (Range r = left.load(std::memory_order_relaxed); r.first < r.end;)
        if (left.compare_exchange_weak(r, {r.first + own, r.end - !own}, std::memory_order_relaxed))
          return own ? r.first : r.end - 1;
      return -1;
    }
  };

  void work(int self) {
    for (int t = 0; t < threads(); t++)
      for (int i; (i = shares_[(self + t) % threads()].take(t == 0)) >= 0;) call_(task_, i);
  }

  void serve(int self) {
    DefaultFloatMode mode;  // a thread starts in that of its parent
    ReadAhead ahead;
    for (uint64_t last = 0;;) {
      uint64_t phase = last;
      opened_.wait([&] {
        ahead.step();
        return stopping_ || (phase = phase_) != last;
      });
      if (stopping_) return;
      last = phase;
      if (phase % 2 == 0) continue;
      __builtin_prefetch(&shares_[self], 1);  // each line that another core has written is a wait of its own
      joined_++;
      if (phase_ == phase) {  // otherwise the job closed before this thread joined
        if (shares_[self].ahead.rounds) ahead = std::exchange(shares_[self].ahead, {});
        work(self);
      }
      if (--joined_ == 0) left_.notify();
    }
  }

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(64) std::atomic<uint64_t> phase_ = 0;  // odd while a job is open
  const void* task_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
  std::atomic<bool> stopping_ = false;
  alignas(64) std::atomic<int> joined_ = 0;
  Signal opened_, left_;
};

// Runs body(row) for each row, in tasks that are long enough to be worth handing to another thread.
template <class Body>
void for_each_row(ThreadPool& pool, int rows, const Body& body) {
  constexpr int PER_TASK = 8;
  pool.run((rows + PER_TASK - 1) / PER_TASK, [&](int task) {
    for (int row = task * PER_TASK; row < rows && row < (task + 1) * PER_TASK; row++) body(size_t(row));
  });
}

}  // namespace ISA
