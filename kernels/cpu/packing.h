// How weights and inputs are rounded and laid out for a tile, in every matmul (docs/arithmetic.md, 3.1).
#pragma once

#include "tile.h"

namespace ISA {

// bfloat16 values as a matmul takes them: zero below 2^-56, and infinite from 2^64. Then every product is exact, and
// no sum is denormal. The instructions that multiply pairs may flush those, and x86 and Arm flush differently.
ALWAYS_INLINE Words operands(Words high_halves) {
  Floats size = (Floats)(high_halves & 0x7fff0000u);
  size = size < 0x1p-56f ? Floats{} : size;
  size = size >= 0x1p64f ? splat(INF) : size;
  return (high_halves & 0x80000000u) | (Words)size;
}

// How an input is held, once it is rounded to the weights' type.
#ifdef HAS_BF16_DOT
template <class T>
using Input = T;
#else
template <class T>
using Input = float;
#endif

constexpr int BLOCK = 16;  // inputs of one row that are packed together

// One of a tile's rows, into [blocks][rows][BLOCK]. A tile then reads all from one pointer, and no two from one set.
// Meanwhile it prefetches the `next` row, which another core may have written.
template <class T>
ALWAYS_INLINE void pack_input(const float* x, int inputs, int rows, Input<T>* packed, const float* next = nullptr) {
  for (int k = 0, depth = round_up(inputs, BLOCK); k < depth; k += LANES) {
    if (next) __builtin_prefetch(next + k);
    Floats values = load_up_to(x + std::min(k, inputs), inputs - k);
    if constexpr (std::is_same_v<T, bfloat16>) values = (Floats)operands(round_to_high_halves(values));
    store(packed + size_t(k & -BLOCK) * rows + (k & (BLOCK - 1)), values);
  }
}

// The next vector of words from a row that has `count` values left.
template <class T, class Source>
ALWAYS_INLINE Words read_words(const Source* row, int count) {
  constexpr int VALUES = LANES * PER_WORD<T>;
  Source padded[VALUES];
  if (count < VALUES) [[unlikely]] {
    std::fill(std::copy_n(row, count, padded), padded + VALUES, 0);
    row = padded;
  }
  if constexpr (std::is_same_v<T, float>) {
    float values[LANES];
    for (int i = 0; i < LANES; i++) values[i] = widen(row[i]);
    return load<Words>(values);
  } else if constexpr (std::is_same_v<Source, bfloat16>) {
    return operands(load<Words>(row)) | operands(load<Words>(row) << 16) >> 16;
  } else {
    Words low = round_to_high_halves(load(row)), high = round_to_high_halves(load(row + LANES));
    return operands(every_other<1>(low, high)) | operands(every_other<0>(low, high)) >> 16;
  }
}

// Turns up to a vector's worth of rows into columns of a block that is PANEL wide, a square of words at a time.
template <int PANEL, class T, class Source>
void write_columns(T* packed, const Source* weight, int rows, int inputs) {
  for (int k = 0; k < inputs; k += LANES * PER_WORD<T>) {
    Words square[LANES];
    for (int r = 0; r < LANES; r++)
      square[r] = r < rows ? read_words<T>(weight + size_t(r) * inputs + k, inputs - k) : Words{};
    transpose(square);
    for (int word = 0, at = k; word < LANES && at < inputs; word++, at += PER_WORD<T>)
      if (rows == LANES) [[likely]]
        std::memcpy(packed + size_t(at) * PANEL, &square[word], sizeof(Words));
      else
        std::memcpy(packed + size_t(at) * PANEL, &square[word], 4 * rows);
  }
}

}  // namespace ISA
