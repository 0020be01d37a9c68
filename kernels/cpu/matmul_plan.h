// How a matmul's rows are cut into tiles, and its tiles into the bands that tasks take. None of it changes a bit.
#pragma once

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

// Tiles and bands are as even as they can be.
struct Plan {
  std::vector<int> tiles;  // where each starts among the grouped rows, and then their end
  std::vector<Band> bands;

  Plan(const int* starts, int matrices, int most_rows, int most_tiles) {
    for (int matrix = 0; matrix < matrices; matrix++) {
      int64_t rows = starts[matrix + 1] - starts[matrix], count = ceil_div(rows, most_rows);
      for (int band = 0, parts = ceil_div(count, most_tiles), first = tiles.size(); band < parts; band++)
        bands.push_back({matrix, int(first + count * band / parts), int(first + count * (band + 1) / parts)});
      for (int tile = 0; tile < count; tile++) tiles.push_back(starts[matrix] + rows * tile / count);
    }
    tiles.push_back(starts[matrices]);
  }

  int rows_of(int tile) const { return tiles[tile + 1] - tiles[tile]; }
};

}  // namespace ISA
