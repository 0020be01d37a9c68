// Where a layer's weights lie: in strips of a few columns, each of which one task of a matmul reads.
#pragma once

#include "compression.h"
#include "memory.h"
#include "packing.h"

namespace ISA {

// `count` strips of [depth][WIDTH], which are zero until they are written.
//
// A plain strip is some panels of [depth][PANEL], one after the other. A compressed one has the same vectors in order
// of depth, and is expanded into a plain one where that is needed.
template <class T>
class Strips {
 public:
  // In bfloat16 a tile is as tall as can be, since it pays once to fetch, expand or widen a weight.
  static constexpr int MOST_ROWS = std::is_same_v<T, bfloat16> ? TILE_SUMS / 2 : TILE_ROWS;
  static constexpr int PANEL = tile_vectors(MOST_ROWS) * LANES;
  static constexpr int WIDTH = std::max(PANEL, 32);
  // With narrower vectors, expanding has not been seen to pay.
  static constexpr bool COMPRESSIBLE = std::is_same_v<T, bfloat16> && LANES >= 8;
  // A compressed group is a block of [GROUP_DEPTH][WIDTH].
  static constexpr int GROUP_DEPTH = COMPRESSIBLE ? Compressed::GROUP * LANES * PER_WORD<T> / WIDTH : 1;
  using Group = Words[Compressed::GROUP];

  const size_t depth;
  const bool compressed;
  const size_t bytes;  // of each

  Strips(Arena& arena, size_t count, size_t depth, bool compress)
      : depth(depth),
        compressed(COMPRESSIBLE && compress && groups() <= Compressed::MOST_GROUPS),
        bytes(compressed ? Compressed::bytes(groups()) : WIDTH * depth * sizeof(T)),
        storage_(arena.allocate(bytes * count)),
        overflows_(compressed ? count : 0) {}

  char* start(size_t strip) const { return storage_.get() + strip * bytes; }
  Compressed as_compressed(size_t strip) const { return {start(strip), groups()}; }

  // The strip itself, or else this thread's room to expand it into.
  T* plain(size_t strip) const {
    return compressed ? scratch<T, Strips>(WIDTH * depth) : reinterpret_cast<T*>(start(strip));
  }

  // Where a column starts in a plain strip.
  ALWAYS_INLINE size_t column_at(size_t column) const {
    return column / PANEL * PANEL * depth + column % PANEL * PER_WORD<T>;
  }

  // Where a group's vector lies in a plain strip.
  ALWAYS_INLINE size_t vector_at(size_t group, int i) const {
    return column_at(i * LANES % WIDTH) + (group * GROUP_DEPTH + i * LANES / WIDTH * PER_WORD<T>)*PANEL;
  }

  // Calls change(the strip, plain), and keeps the result.
  template <class Change>
  void edit(size_t strip, Change change) {
    T* values = plain(strip);
    if constexpr (COMPRESSIBLE)
      if (compressed) {
        Compressed stored = as_compressed(strip);
        for (size_t group = 0; group < groups(); group++) {
          Group vectors;
          stored.read(group, vectors);
          for (int i = 0; i < Compressed::GROUP; i++) store_words(values + vector_at(group, i), vectors[i]);
        }
        change(values);
        auto get = [&](size_t group, int i) { return load<Words>(values + vector_at(group, i)); };
        return stored.write(get, overflows_[strip]);
      }
    change(values);
  }

  // The first `count` values of a column.
  void read_column(size_t strip, int column, size_t count, float* y) const {
    if constexpr (COMPRESSIBLE)
      if (compressed) {
        const Compressed stored = as_compressed(strip);
        for (size_t first = 0; first < count; first += GROUP_DEPTH) {
          Group vectors;
          stored.read(first / GROUP_DEPTH, vectors);
          for (size_t k = 0; k < GROUP_DEPTH && first + k < count; k++)
            y[first + k] = widen(load<T>(reinterpret_cast<T*>(vectors) + block_index<T>(k, column, WIDTH)));
        }
        return;
      }
    const T* values = plain(strip) + column_at(column);
    for (size_t k = 0; k < count; k++) y[k] = widen(values[block_index<T>(k, 0, PANEL)]);
  }

 private:
  size_t groups() const { return depth / GROUP_DEPTH; }

  std::shared_ptr<char> storage_;
  std::vector<Compressed::Overflow> overflows_;
};

}  // namespace ISA
