// Copies between a pool's own layout and the plain one in which its contents travel (`Stored` in kernels/interface.py).
//
// Each pool has one `transfer` for both ways, so the two cannot disagree.
#pragma once

#include "batch.h"
#include "tile.h"

namespace ISA {

// The way is in the type of the plain side, which is const if it is to be written to the pool.
template <class T, class Plain>
ALWAYS_INLINE void transfer_run(T* stored, Plain* plain, size_t count) {
  if constexpr (std::is_const_v<Plain>)
    std::memcpy(stored, plain, count * sizeof(T));
  else
    std::memcpy(plain, stored, count * sizeof(T));
}

// A block of [PAGE][width], of which `plain` has the first columns.
template <class T, class Plain>
void transfer_rows(T* __restrict block, int width, Plain* __restrict plain, size_t columns) {
  for (int row = 0; row < PAGE; row += PER_WORD<T>, block += PER_WORD<T> * width, plain += PER_WORD<T> * columns)
    for (size_t column = 0; column < columns; column++)
      for (int half = 0; half < PER_WORD<T>; half++)
        transfer_run(block + column * PER_WORD<T> + half, plain + half * columns + column, 1);
}

// A block of [depth][PAGE], which `plain` has transposed.
template <class T, class Plain>
void transfer_columns(T* __restrict block, Plain* __restrict plain, size_t depth) {
  for (size_t k = 0; k < depth; k += PER_WORD<T>)
    for (int column = 0; column < PAGE; column++)
      transfer_run(block + block_index<T>(k, column, PAGE), plain + column * depth + k, PER_WORD<T>);
}

}  // namespace ISA
