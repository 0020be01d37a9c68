// Fetching memory before it is needed. Nothing here reads through a pointer, so none needs to be valid.
#pragma once

#include <vector>

#include "simd.h"

namespace ISA {

// For a few lines that another core may have written. Waiting for each in turn would take much longer.
template <bool TO_WRITE = false, class T>
ALWAYS_INLINE void prefetch_all(const T* start, size_t count) {
  for (size_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(start + i, TO_WRITE);
}

// Measured: an AMD core reads fastest in one stream. On an Intel core, one stream keeps too few reads in flight.
inline const bool READS_IN_ONE_STREAM =
#ifdef __x86_64__
    (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#else
    false;
#endif

// A stretch of memory that is fetched into the L2 cache in rounds, beside other work.
class Prefetch {
 public:
  static constexpr size_t LINES = 8, BYTES = LINES * 64;  // of a round

  Prefetch() = default;
  // There must be a round for every BYTES, or more.
  Prefetch(const char* start, size_t bytes, size_t rounds)
      : address_(start),
        apart_(READS_IN_ONE_STREAM ? 64 : round_up(bytes / LINES, 64)),
        step_(ceil_div(READS_IN_ONE_STREAM ? bytes : apart_, rounds)) {}

  // A round's lines come in order.
  ALWAYS_INLINE void fetch(size_t line) {
    prefetch_to_l2(address_ + line * apart_);
    if (line == LINES - 1) address_ += step_;
  }

 private:
  const char* address_ = nullptr;
  size_t apart_ = 0, step_ = 0;
};

// Scattered blocks that are read in order, some of them several times. They are fetched at an even pace all the same.
class Lookahead {
 public:
  static constexpr int DISTANCE = 8;  // blocks
  std::vector<const void*> blocks;    // each once, and then up to DISTANCE that somebody else will read

  // `passes` is how many times any of the first `count` blocks will be read.
  void start(size_t block_bytes, size_t count, size_t passes) {
    block_bytes_ = block_bytes;
    position_ = (READS_IN_ONE_STREAM ? DISTANCE / 2 : DISTANCE) * ONE;
    last_ = (count + DISTANCE) * ONE;
    pace_ = count * ONE / passes / block_bytes;
    blocks.resize(count + DISTANCE + MOST_STREAMS, blocks.back());
  }

  // For a loop that prefetches BYTES, a line from each of some places at a time. Returns how far they move each time.
  template <size_t BYTES, int PLACES>
  ALWAYS_INLINE size_t next(const char* (&ahead)[PLACES]) {
    uint64_t position = std::min(position_, last_);
    position_ += BYTES * pace_;
    auto at = [&](uint64_t block, uint64_t fraction, size_t part) {
      return static_cast<const char*>(blocks[block]) + fraction % ONE * block_bytes_ / ONE / part * part;
    };
    for (int i = 0; i < PLACES; i++)
      ahead[i] = READS_IN_ONE_STREAM ? at(position / ONE, position, BYTES) + 64 * i
                                     : at(position / ONE / PLACES * PLACES + i, position / PLACES, BYTES / PLACES);
    return READS_IN_ONE_STREAM ? 64 * PLACES : 64;
  }

 private:
  static constexpr int MOST_STREAMS = 4;
  static constexpr uint64_t ONE = uint64_t{1} << 32;  // block, in the fixed point of the last three
  uint64_t block_bytes_, position_, last_, pace_;
};

}  // namespace ISA
