// The one inner loop behind matmul and both halves of attention.
//
// Lanes run across output columns, and each lane adds its own products in order of depth. No sum is split or
// reordered, so an output has the same bits in a tile of any shape, beside any other rows, on any thread.
#pragma once

#include <cstddef>
#include <type_traits>

#include "simd.h"

namespace ISA {

// A block is a [depth][width] matrix stored as 32-bit words: one float, or two bfloat16 neighbours in depth.
template <class T>
constexpr int PER_WORD = 4 / sizeof(T);

template <class T>
ALWAYS_INLINE size_t block_index(size_t k, int column, int width) {
  return (k / PER_WORD<T> * width + column) * PER_WORD<T> + k % PER_WORD<T>;
}

// How many vectors of columns a tile of `rows` rows covers without running out of registers.
constexpr int tile_vectors(int rows) { return rows * 4 <= TILE_SUMS ? 4 : 2; }

// Calls body.operator()<ROWS>() with `rows` as a compile-time constant.
template <int ROWS = TILE_ROWS, class Body>
ALWAYS_INLINE void with_rows(int rows, Body&& body) {
  if constexpr (ROWS == 1)
    body.template operator()<1>();
  else if (rows == ROWS)
    body.template operator()<ROWS>();
  else
    with_rows<ROWS - 1>(rows, body);
}

template <int ROWS, int VECTORS>
struct Tile {
  static constexpr int LINES = ceil_div(VECTORS * LANES * 4, 64);  // of the cache, that a word of depth takes up
  Floats sums[ROWS][VECTORS] = {};

  // sums[r][v] += x[r * x_stride + k] * (row k of a block of `width` columns, from columns[v] on), for k in [from, to).
  // Meanwhile it prefetches a line per word from each place in `ahead` on, `step` bytes apart.
  template <class T>
  ALWAYS_INLINE void accumulate(const float* x, size_t x_stride, const T* const (&columns)[VECTORS], size_t width,
                                size_t from, size_t to, const char* const (&ahead)[LINES], size_t step = 64) {
    size_t offset = (from - from % PER_WORD<T>)*width, fetched = 0;
    const float* end = x + to - to % PER_WORD<T>;
    x += from;
    if (from % PER_WORD<T>) {
      add<1, multiply_add>(x++, x_stride, columns, offset);
      offset += width * PER_WORD<T>;
    }
    for (; x != end; x += PER_WORD<T>, offset += width * PER_WORD<T>) {
      for (const char* start : ahead) prefetch_to_l2(start + fetched);
      fetched += step;
      add<0, multiply_add>(x, x_stride, columns, offset);
      if constexpr (PER_WORD<T> == 2) add<1, multiply_add>(x + 1, x_stride, columns, offset);
    }
    if (to % PER_WORD<T>) add<0, multiply_add>(x, x_stride, columns, offset);
  }

  // A matmul's step: the same for one word of depth, `offset` elements into the block.
  ALWAYS_INLINE void add_word(const float* x, size_t x_stride, const float* const (&columns)[VECTORS], size_t offset) {
    add<0, multiply_add>(x, x_stride, columns, offset);
  }

  // A pair's second product comes first, as the CPUs that multiply pairs have it. x holds bfloat16 values.
  ALWAYS_INLINE void add_word(const float* x, size_t x_stride, const bfloat16* const (&columns)[VECTORS],
                              size_t offset) {
    add<1, add_exact_product>(x + 1, x_stride, columns, offset);
    add<0, add_exact_product>(x, x_stride, columns, offset);
  }

#ifdef HAS_BF16_DOT
  ALWAYS_INLINE void add_word(const bfloat16* x, size_t x_stride, const bfloat16* const (&columns)[VECTORS],
                              size_t offset) {
#pragma GCC unroll 16
    for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 16
      for (int v = 0; v < VECTORS; v++)
        sums[r][v] = dot_pairs(load<uint32_t>(x + r * x_stride), load<Words>(columns[v] + offset), sums[r][v]);
  }
#endif

 private:
  template <int HALF, class T>
  static ALWAYS_INLINE Floats unpack(const T* words) {
    if constexpr (std::is_same_v<T, float>) return load(words);
    return (Floats)(HALF ? load<Words>(words) & 0xffff0000u : load<Words>(words) << 16);
  }

  template <int HALF, auto step, class T>
  ALWAYS_INLINE void add(const float* x, size_t x_stride, const T* const (&columns)[VECTORS], size_t offset) {
    // The same products either way; the shorter side stays in registers.
    if constexpr (ROWS < VECTORS) {
#pragma GCC unroll 16
      for (int v = 0; v < VECTORS; v++)
#pragma GCC unroll 16
        for (int r = 0; r < ROWS; r++)
          sums[r][v] = step(splat(x[r * x_stride]), unpack<HALF>(columns[v] + offset), sums[r][v]);
    } else {
#pragma GCC unroll 16
      for (int r = 0; r < ROWS; r++)
#pragma GCC unroll 16
        for (int v = 0; v < VECTORS; v++)
          sums[r][v] = step(splat(x[r * x_stride]), unpack<HALF>(columns[v] + offset), sums[r][v]);
    }
  }
};

}  // namespace ISA
