// Some queries' attention over one KV head's pages (docs/arithmetic.md, 6.2).
//
// The queries are rows of tiles. A tile goes through the pages that all its rows share, and then each sequence's rows
// go through the rest of their own. The tiles take the shared pages a few at a time, while those are in the cache.
#pragma once

#include <span>
#include <vector>

#include "batch.h"
#include "memory.h"
#include "prefetch.h"
#include "softmax.h"
#include "tile.h"

namespace ISA {

// One KV head of one layer. A page has a block of keys, [head_size][PAGE], and one of values, [PAGE][width].
template <class T>
struct HeadPages {
  const T *keys, *values;
  int head_size, width;

  size_t block_size() const { return size_t(PAGE) * width; }
};

// One head of one token.
struct Query {
  const float* in;
  float* out;
  const int* table;  // the same pointer for all of one sequence
  int shared;        // how many leading pages it has in common with the query before it
  int begin, end;    // the positions that it sees
  float sink;        // -inf weighs nothing
};

template <class T>
class AttentionTask {
 public:
  static constexpr int MOST_ROWS = TILE_SUMS / 2;  // of a tile

  // `upcoming` is the first few blocks of the task that will most likely be next.
  void run(const HeadPages<T>& pages, std::span<const Query> queries, float scale, float cap,
           std::span<const void* const> upcoming) {
    pages_ = pages;
    lay_out(queries, scale);
    look_ahead(upcoming);

    in_shared_chunks([&](const Rows& tile, int from, int to) { score(tile, from, to); });
    for (const Rows& rows : sequences_) score(rows, rows.first_page, rows.end_page);
    for (Row& row : rows_) {
      int skipped = row.begin / PAGE * PAGE;  // a page is 16 positions, so each keeps its lane of the total
      row.total = exponentiate(row.weights_at(skipped / PAGE), row.begin - skipped, row.end - skipped, cap, row.sink,
                               row.page_stride);
    }

    for (const Row& row : rows_) prefetch_all<true>(row.out, pages.head_size);
    in_shared_chunks([&](const Rows& tile, int, int to) { add_together(tile.rows, to * PAGE); });
    for (const Rows& rows : sequences_) {
      add_together(rows.rows, rows.end_page * PAGE);
      for_each_run(rows.rows, &Row::end, [&](std::span<Row> heads) { add_together(heads, heads[0].end); });
    }
    for (const Row& row : rows_)
      for (int d = 0; d < pages.head_size; d += LANES)
        store_up_to(row.out + d, load(row.sums + d) / row.total, pages.head_size - d);
  }

 private:
  static_assert(PAGE % LANES == 0);
  static constexpr int CHUNK = 8;  // pages

  // A tile's scaled queries and its weights are [..][rows][PAGE], so that one pointer reaches all its rows.
  struct Row : Query {
    float *scaled, *weights, *sums;
    int page_stride, first_page;  // of its tile's weights
    int done;                     // the position up to which its sums have come
    float total;

    float* weights_at(int page) const { return weights + size_t(page - first_page) * page_stride; }
  };

  // Neighbours in a tile, and the pages that they go through together.
  struct Rows {
    std::span<Row> rows;
    int first_page, end_page;
  };

  // Calls body(rows) for each run of rows that are equal in a field.
  template <class Field, class Body>
  static void for_each_run(std::span<Row> rows, Field field, Body body) {
    for (size_t first = 0, end = 1; first < rows.size(); end++)
      if (end == rows.size() || rows[end].*field != rows[first].*field)
        body(rows.subspan(first, end - first)), first = end;
  }

  static Rows with_all_pages(std::span<Row> rows) {
    return {rows, std::ranges::min(rows, {}, &Row::begin).begin / PAGE,
            ceil_div(std::ranges::max(rows, {}, &Row::end).end, PAGE)};
  }

  void lay_out(std::span<const Query> queries, float scale) {
    rows_.clear(), tiles_.clear(), sequences_.clear();
    for (const Query& query : queries) {
      rows_.push_back({query, {}, {}, {}, 0, 0, query.begin, 0});
      prefetch_all(query.in, pages_.head_size);
    }
    size_t depth = round_up(pages_.head_size, PAGE), floats = 0;
    for (size_t first = 0; first < rows_.size(); first += MOST_ROWS) {
      tiles_.push_back(
          with_all_pages(std::span(rows_).subspan(first, std::min<size_t>(MOST_ROWS, rows_.size() - first))));
      floats += tiles_.back().rows.size() * (2 * depth + (tiles_.back().end_page - tiles_.back().first_page) * PAGE);
    }
    float* free = scratch<float, AttentionTask>(floats);
    for (Rows& tile : tiles_) {
      int count = tile.rows.size();
      float *scaled = free, *sums = scaled + count * depth, *weights = sums + count * depth;
      free = weights + size_t(tile.end_page - tile.first_page) * count * PAGE;
      std::fill(sums, weights, 0.f);
      for (int r = 0; r < count; r++) {
        Row& row = tile.rows[r];
        row.scaled = scaled + r * PAGE, row.weights = weights + r * PAGE, row.sums = sums + r * pages_.width;
        row.page_stride = count * PAGE, row.first_page = tile.first_page;
        for (int d = 0; d < pages_.head_size; d += LANES)
          store(row.scaled + d / PAGE * row.page_stride + d % PAGE,
                load_up_to(row.in + d, pages_.head_size - d) * scale);
        if (r) tile.end_page = std::min(tile.end_page, row.shared);
      }
      tile.end_page = std::max(tile.first_page, tile.end_page);
      for_each_run(tile.rows, &Row::table, [&](std::span<Row> rows) {
        sequences_.push_back(with_all_pages(rows));
        sequences_.back().first_page = std::max(sequences_.back().first_page, tile.end_page);
      });
    }
  }

  void look_ahead(std::span<const void* const> upcoming) {
    auto& blocks = ahead_.blocks;
    blocks.clear();
    size_t passes = 0;
    for (const T* kind : {pages_.keys, pages_.values}) {
      auto list = [&](const Rows& rows, int from) {
        passes += std::max(0, rows.end_page - rows.first_page);
        for (int page = std::max(from, rows.first_page); page < rows.end_page; page++)
          blocks.push_back(kind + rows.rows[0].table[page] * pages_.block_size());
      };
      for (int listed = 0; const Rows& tile : tiles_) {
        list(tile, std::min(listed, tile.rows[0].shared));
        listed = tile.end_page;
      }
      for (const Rows& rows : sequences_) list(rows, 0);
    }
    size_t own = blocks.size();
    blocks.insert(blocks.end(), upcoming.begin(), upcoming.end());
    ahead_.start(pages_.block_size() * sizeof(T), own, passes);
  }

  // Calls body(tile, from, to) for the pages that each tile's rows share.
  template <class Body>
  void in_shared_chunks(Body body) const {
    int first = std::ranges::min(tiles_, {}, &Rows::first_page).first_page;
    int end = std::ranges::max(tiles_, {}, &Rows::end_page).end_page;
    for (int chunk = tiles_.size() > 1 ? CHUNK : end - first; first < end; first += chunk)
      for (const Rows& tile : tiles_)
        if (int from = std::max(first, tile.first_page), to = std::min(first + chunk, tile.end_page); from < to)
          body(tile, from, to);
  }

  // Adds up to PAGE of depth to a tile, and prefetches as much.
  template <int ROWS, int VECTORS>
  ALWAYS_INLINE void accumulate(Tile<ROWS, VECTORS>& tile, const float* x, const T* const (&columns)[VECTORS],
                                size_t width, size_t from, size_t to) {
    const char* ahead[Tile<ROWS, VECTORS>::LINES];
    size_t step = ahead_.next<PAGE * VECTORS * LANES * sizeof(T)>(ahead);
    tile.accumulate(x, PAGE, columns, width, from, to, ahead, step);
  }

  void score(const Rows& rows, int from, int to) {
    if (from < to) with_rows<MOST_ROWS>(rows.rows.size(), [&]<int ROWS>() { score<ROWS>(rows.rows[0], from, to); });
  }

  // Scores whole pages. The positions that a row does not see are junk, which `exponentiate` masks.
  template <int ROWS>
  __attribute__((noinline)) void score(const Row& first, int from, int to) {
    constexpr int VECTORS = tile_vectors(ROWS);
    const int head_size = pages_.head_size, page_stride = first.page_stride;
    for (int position = from * PAGE; position < to * PAGE; position += VECTORS * LANES) {
      const T* columns[VECTORS];
      float* scores[VECTORS];
      for (int v = 0; v < VECTORS; v++) {
        unsigned at = std::min(position + v * LANES, to * PAGE - LANES);  // a tile that overhangs repeats a vector
        columns[v] = pages_.keys + first.table[at / PAGE] * pages_.block_size() + at % PAGE * PER_WORD<T>;
        scores[v] = first.weights_at(at / PAGE) + at % PAGE;
      }
      Tile<ROWS, VECTORS> tile;
      const float* x = first.scaled;
      for (int d = 0; d < head_size; d += PAGE, x += page_stride) {
        accumulate(tile, x, columns, PAGE, 0, std::min(PAGE, head_size - d));
        for (const T*& column : columns) column += PAGE * PAGE;
      }
#pragma GCC unroll 32
      for (int i = 0; i < ROWS * VECTORS; i++)
        store(scores[i % VECTORS] + i / VECTORS * PAGE, tile.sums[i / VECTORS][i % VECTORS]);
    }
  }

  // Brings rows that have the same pages up to `limit`, or as far as all of them see. A row whose window starts
  // sooner first catches up alone. Giving the others a weight of zero instead would let a NaN there reach them.
  void add_together(std::span<Row> rows, int limit) {
    int from = 0, to = limit;
    for (const Row& row : rows) from = std::max(from, row.done), to = std::min(to, row.end);
    if (from >= to) return;
    for (Row& row : rows) {
      if (row.done < from) add_values<1>(row, row.done, from);
      row.done = to;
    }
    with_rows<MOST_ROWS>(rows.size(), [&]<int ROWS>() { add_values<ROWS>(rows[0], from, to); });
  }

  // sums[r] += weights[r][p] * value[p] for p in [from, to).
  template <int ROWS>
  __attribute__((noinline)) void add_values(const Row& first, int from, int to) {
    constexpr int VECTORS = tile_vectors(ROWS);
    const int width = pages_.width, passes = ceil_div(width, VECTORS * LANES);
    // Several passes over the head's dimensions find a chunk of pages still in the cache.
    for (int chunk = passes > 1 ? CHUNK * PAGE : to, stop; from < to; from = stop) {
      stop = std::min(to, (from / chunk + 1) * chunk);
      for (int pass = 0; pass < passes; pass++) {
        int dimensions[VECTORS];  // a tile that overhangs the head repeats its last vector
        for (int v = 0; v < VECTORS; v++) dimensions[v] = std::min((pass * VECTORS + v) * LANES, width - LANES);
        Tile<ROWS, VECTORS> tile;
        float* sums = first.sums;
#pragma GCC unroll 32
        for (int i = 0; i < ROWS * VECTORS; i++)
          tile.sums[i / VECTORS][i % VECTORS] = load(sums + i / VECTORS * width + dimensions[i % VECTORS]);
        for (int position = from, end; position < stop; position = end) {
          int page = position / PAGE;
          end = std::min(stop, (page + 1) * PAGE);
          const T* block = pages_.values + first.table[page] * pages_.block_size();
          const T* columns[VECTORS];
          for (int v = 0; v < VECTORS; v++) columns[v] = block + dimensions[v] * PER_WORD<T>;
          accumulate(tile, first.weights_at(page), columns, width, position % PAGE, end - page * PAGE);
        }
#pragma GCC unroll 32
        for (int i = 0; i < ROWS * VECTORS; i++)
          store(sums + i / VECTORS * width + dimensions[i % VECTORS], tile.sums[i / VECTORS][i % VECTORS]);
      }
    }
  }

  HeadPages<T> pages_;
  std::vector<Row> rows_;
  std::vector<Rows> tiles_, sequences_;  // the pages that a tile shares, and those that each sequence in it has left
  Lookahead ahead_;
};

}  // namespace ISA
