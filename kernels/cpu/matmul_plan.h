// How a matmul's rows are cut into tiles, and its tiles into the bands that tasks take. None of it changes a bit.
#pragma once

#include <unistd.h>

#include <vector>

#include "simd.h"

namespace ISA {

// Which rows go through which matrix. Matrix m makes the rows order[starts[m] .. starts[m + 1] - 1] of y.
struct Grouping {
  const int* starts;
  const int* order;  // null for 0, 1, 2, ...
  int repeats;       // row i of y is made from row i / repeats of x

  size_t target(size_t place) const { return order ? order[place] : place; }
  size_t source(size_t place) const { return target(place) / repeats; }
};

// Some tiles of one matrix's rows. A task takes one band through one strip.
struct Band {
  int matrix, first, end;
};

// The most that a band's rows may take, so that they stay in the L2 cache while the strips pass by. The taller a band,
// the less often a strip is fetched and expanded.
inline const size_t BAND_BYTES =
#ifdef _SC_LEVEL2_CACHE_SIZE
    std::clamp<long>(sysconf(_SC_LEVEL2_CACHE_SIZE) / 2, 192 << 10, 512 << 10);
#else
    192 << 10;
#endif

// Tiles and bands are as even as they can be.
struct Plan {
  std::vector<int> tiles;  // where each starts among the grouped rows, and then their end
  std::vector<Band> bands;

  Plan(const int* starts, int matrices, int most_rows, int most_tiles, int threads) {
    for (int matrix = 0; matrix < matrices; matrix++) {
      int64_t rows = starts[matrix + 1] - starts[matrix], count = ceil_div(rows, most_rows);
      int parts = ceil_div(count, most_tiles);
      // A thread with rows of its own reads what it wrote itself. That pays once there are enough for each.
      if (matrices == 1 && count >= 8 * threads) parts = round_up(parts, threads);
      for (int band = 0, first = tiles.size(); band < parts; band++)
        bands.push_back({matrix, int(first + count * band / parts), int(first + count * (band + 1) / parts)});
      for (int tile = 0; tile < count; tile++) tiles.push_back(starts[matrix] + rows * tile / count);
    }
    tiles.push_back(starts[matrices]);
  }

  int rows_of(int tile) const { return tiles[tile + 1] - tiles[tile]; }
};

}  // namespace ISA
