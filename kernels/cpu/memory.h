// Long-lived memory: for weights, for the KV pool, and for what a kernel holds between its passes.
#pragma once

#include <sys/mman.h>

#include <memory>
#include <new>
#include <vector>

#include "simd.h"

namespace ISA {

// Zeroed memory, on huge pages where the system has them. It takes up RAM only once it is written.
inline std::shared_ptr<char> map_zeroed(size_t bytes) {
#ifdef __SANITIZE_ADDRESS__  // which guards only the heap
  return {new (std::align_val_t{64}) char[bytes](), [](char* p) { ::operator delete[](p, std::align_val_t{64}); }};
#endif
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(start, bytes, MADV_HUGEPAGE);
#endif
  return {static_cast<char*>(start), [bytes](char* p) { munmap(p, bytes); }};
}

// Room for `size` values, which is the caller's until its thread asks again for the same `User`.
template <class T, class User>
T* scratch(size_t size) {
  struct alignas(64) Line {
    T values[64 / sizeof(T)];
  };
  thread_local std::vector<Line> lines;
  lines.resize(std::max(lines.size(), ceil_div(size * sizeof(T), sizeof(Line))));
  return reinterpret_cast<T*>(lines.data());
}

// Cuts matrices from large slabs, since many are smaller than a huge page. A slab lives as long as any of them.
class Arena {
 public:
  std::shared_ptr<char> allocate(size_t bytes) {
    bytes = round_up(bytes, 64);
    if (used_ + bytes > size_) {
      size_t size = std::max(bytes, SLAB);
      slab_ = map_zeroed(size);
      size_ = size;
      used_ = 0;
    }
    used_ += bytes;
    return {slab_, slab_.get() + used_ - bytes};
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr size_t SLAB = 0;  // so that each matrix has guards of its own
#else
  static constexpr size_t SLAB = 64 << 20;
#endif
  std::shared_ptr<char> slab_;
  size_t size_ = 0, used_ = 0;
};

}  // namespace ISA
