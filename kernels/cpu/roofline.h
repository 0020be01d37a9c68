// What this machine can do at best with this instruction set, for benchmarks to hold the kernels against.
#pragma once

#include <chrono>

#include "memory.h"
#include "thread_pool.h"

namespace ISA {

template <class Task>
double fastest_seconds(ThreadPool& pool, int tasks, const Task& task) {
  double fastest = INF;
  for (int attempt = 0; attempt < 5; attempt++) {
    auto start = std::chrono::steady_clock::now();
    pool.run(tasks, task);
    fastest = std::min(fastest, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return fastest;
}

// Operations per second, all in registers. `step` does `operations` in each lane.
template <class Step>
double arithmetic_rate(ThreadPool& pool, int operations, Step step) {
  constexpr int TASKS = 256, ROUNDS = 20000;
  volatile float unknown = 1e-5f;  // so that the sums stay finite and need rounding, as real ones do
  return double(operations) * LANES * TILE_SUMS * ROUNDS * TASKS / fastest_seconds(pool, TASKS, [&](int) {
           Floats x = splat(unknown), sums[TILE_SUMS], total{};
           for (Floats& sum : sums) sum = splat(unknown);
           for (int round = 0; round < ROUNDS; round++)
#pragma GCC unroll 32
             for (Floats& sum : sums) sum = step(x, sum);
           for (Floats sum : sums) total += sum;
           [[maybe_unused]] volatile float kept = max_lane(total);
         });
}

// With `pairs`, in the way that a bfloat16 matmul multiplies.
inline double peak_arithmetic(ThreadPool& pool, bool pairs) {
#ifdef HAS_BF16_DOT
  if (pairs) return arithmetic_rate(pool, 4, [](Floats x, Floats sum) { return dot_pairs(0x3f803f80, (Words)x, sum); });
#endif
  if (pairs) return arithmetic_rate(pool, 2, [](Floats x, Floats sum) { return add_exact_product(sum, x, sum); });
  return arithmetic_rate(pool, 2, [](Floats x, Floats sum) { return multiply_add(sum, x, sum); });
}

// Bytes per second from memory, with the number of streams per thread that suits the machine best.
inline double peak_reading(ThreadPool& pool, size_t bytes) {
  constexpr size_t BLOCK = 1 << 20;
  int blocks = ceil_div(bytes, BLOCK);
  auto memory = map_zeroed(blocks * BLOCK);
  std::memset(memory.get(), 1, blocks * BLOCK);
  double fastest = INF;
  for (size_t streams : {1, 2, 4, 8, 16})
    fastest = std::min(fastest, fastest_seconds(pool, blocks, [&](int block) {
                         const char* start = memory.get() + block * BLOCK;
                         uint64_t total = 0;
                         for (size_t line = 0, length = BLOCK / streams; line < length; line += 64)
                           for (size_t at = line; at < BLOCK; at += length) {
                             prefetch_to_l2(start + at + 2048);
                             total += load<uint64_t>(start + at);
                           }
                         [[maybe_unused]] volatile uint64_t kept = total;
                       }));
  return blocks * BLOCK / fastest;
}

}  // namespace ISA
