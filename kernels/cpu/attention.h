// Causal attention over paged keys and values. Prefill and decode are the same code, and both read from the pages.
//
// The order of each sum depends on the query's position alone (docs/arithmetic.md, 6).
#pragma once

#include <vector>

#include "batch.h"
#include "contents.h"
#include "memory.h"
#include "rope.h"
#include "softmax.h"
#include "thread_pool.h"
#include "tile.h"

namespace ISA {

// How a layer's products of queries and keys become weights.
struct Scoring {
  float scale;
  int window;          // a query sees so many positions, its own included
  float cap;           // or 0 for none
  const float* sinks;  // [heads], or null
};

template <class T>
class Attention {
 public:
  const int layers, heads, kv_heads, head_size, pages;

  Attention(ThreadPool& pool, int layers, int heads, int kv_heads, int head_size, int pages)
      : layers(layers),
        heads(heads),
        kv_heads(kv_heads),
        head_size(head_size),
        pages(pages),
        pool_(pool),
        width_(round_up(head_size, LANES)),
        storage_(map_zeroed(size_t(layers) * kv_heads * 2 * pages * block_size() * sizeof(T))) {}

  void copy_page(int from, int to) {
    for (size_t part = 0; part < size_t(layers) * kv_heads * 2; part++)
      std::memmove(blocks(part) + to * block_size(), blocks(part) + from * block_size(), block_size() * sizeof(T));
  }

  int places() const { return pages; }
  size_t plain_size() const { return size_t(kv_heads) * layers * 2 * PAGE * head_size; }

  // plain: [kv_heads][layers][2][PAGE][head_size].
  template <class Plain>
  void transfer(int page, Plain* plain) {
    for (int head = 0; head < kv_heads; head++)
      for (int layer = 0; layer < layers; layer++, plain += 2 * PAGE * head_size) {
        transfer_columns(keys(layer, head) + page * block_size(), plain, head_size);
        transfer_rows(values(layer, head) + page * block_size(), width_, plain + PAGE * head_size, head_size);
      }
  }

  // qkv: [rows][heads + 2 * kv_heads][head_size], rotated in place. rotations: [rows][rotated], or null.
  // y: [rows][heads][head_size].
  void apply(int layer, const Batch& batch, float* qkv, const float* rotations, int rotated, const Scoring& scoring,
             float* y) {
    for_each_row(pool_, batch.tokens.size(), [&](size_t row) {
      float* own = qkv + row * qkv_size();
      if (rotations)
        for (int head = 0; head < heads + kv_heads; head++)
          rotate(own + head * head_size, rotations + row * rotated, rotated);
      store_row(layer, batch.spans[batch.span_of_row[row]], batch.positions[row], own);
    });

    // The query heads that share a KV head sit in one tile, which reads their keys and values once.
    int group = heads / kv_heads;
    std::vector<std::pair<const Batch::Span*, int>> tiles;
    for (const auto& span : batch.spans)
      for (int query = 0; query < span.rows * group; query += TILE_ROWS) tiles.emplace_back(&span, query);
    int tasks = kv_heads * tiles.size();
    auto pages_of = [&](int task) {
      auto [span, first] = tiles[task % tiles.size()];
      int kv_head = task / tiles.size(), position = span->start + first / group;
      // Pages before the window are left out. A page is 16 positions, so each keeps its lane of the total.
      int skipped = std::max(0, position + 1 - scoring.window) / PAGE;
      return Pages{keys(layer, kv_head), values(layer, kv_head), &span->pages[skipped], skipped,
                   position / PAGE + 1 - skipped};
    };
    pool_.run(tasks, [&](int task) {
      int kv_head = task / tiles.size();
      const Batch::Span& span = *tiles[task % tiles.size()].first;
      int first = tiles[task % tiles.size()].second;
      Pages next = pages_of((task + 1) % tasks), own = pages_of(task);
      own.next = &next;
      with_rows(std::min(TILE_ROWS, span.rows * group - first), [&]<int ROWS>() {
        Query queries[ROWS];
        for (int r = 0; r < ROWS; r++) {
          size_t token = (first + r) / group, head = kv_head * group + (first + r) % group;
          size_t row = span.first_row + token;
          int end = span.start + token + 1 - own.skipped * PAGE;
          queries[r] = {qkv + row * qkv_size() + head * head_size, y + (row * heads + head) * head_size,
                        std::max(0, end - scoring.window), end, scoring.sinks ? scoring.sinks[head] : -INF};
        }
        attend(queries, own, scoring);
      });
    });
  }

 private:
  static_assert(PAGE % LANES == 0);

  struct Query {
    const float* in;
    float* out;
    int begin, end;  // the positions that it sees, from the start of its task's pages
    float sink;      // -inf weighs nothing
  };

  // What one task reads: its keys, and then its values.
  struct Pages {
    const T *keys, *values;
    const int* table;
    int skipped, count;  // `count` is that of the first query
    const Pages* next = nullptr;
  };

  // The block that will be read some time after a task's nth, which may be among its values or the next task's keys.
  const char* block_ahead(const Pages& own, int nth) const {
    constexpr int DISTANCE = 8;
    int at = nth + DISTANCE;
    const T* block =
        at < own.count ? own.keys + own.table[at] * block_size()
        : at < 2 * own.count
            ? own.values + own.table[at - own.count] * block_size()
            : own.next->keys + own.next->table[std::min(at - 2 * own.count, own.next->count - 1)] * block_size();
    return reinterpret_cast<const char*>(block);
  }

  // Each (layer, KV head, page) has a block of keys, [head_size][PAGE], and one of values, [PAGE][width_].
  size_t block_size() const { return size_t(PAGE) * width_; }
  T* blocks(size_t part) const { return reinterpret_cast<T*>(storage_.get()) + part * pages * block_size(); }
  T* keys(int layer, int kv_head) const { return blocks((layer * kv_heads + kv_head) * 2); }
  T* values(int layer, int kv_head) const { return blocks((layer * kv_heads + kv_head) * 2 + 1); }
  size_t qkv_size() const { return size_t(heads + 2 * kv_heads) * head_size; }

  void store_row(int layer, const Batch::Span& span, int position, const float* qkv) {
    if (position < span.stored) return;
    size_t block = span.pages[position / PAGE] * block_size();
    int slot = position % PAGE;
    for (int head = 0; head < kv_heads; head++) {
      const float* key = qkv + (heads + head) * head_size;
      const float* value = key + kv_heads * head_size;
      T *key_block = keys(layer, head) + block, *value_block = values(layer, head) + block;
      for (int d = 0; d < head_size; d++) key_block[block_index<T>(d, slot, PAGE)] = narrow<T>(key[d]);
      for (int d = 0; d < head_size; d++) value_block[block_index<T>(slot, d, width_)] = narrow<T>(value[d]);
    }
  }

  // The queries come in order of position.
  template <int ROWS>
  void attend(const Query (&queries)[ROWS], const Pages& pages, const Scoring& scoring) const {
    const Query &earliest = queries[0], &latest = queries[ROWS - 1];

    size_t stride = round_up(latest.end, 4 * LANES) + 16;  // the extra line keeps the rows out of one cache set
    thread_local std::vector<float> scratch;
    scratch.resize(std::max(scratch.size(), ROWS * (stride + 2 * width_)));
    float *q = scratch.data(), *sums = q + ROWS * width_, *weights = sums + ROWS * width_;

    for (int r = 0; r < ROWS; r++)
      for (int d = 0; d < head_size; d++) q[r * width_ + d] = queries[r].in[d] * scoring.scale;
    score<ROWS>(q, pages, latest.end, weights, stride);
    float totals[ROWS];
    for (int r = 0; r < ROWS; r++)
      totals[r] = exponentiate(weights + r * stride, queries[r].begin, queries[r].end, scoring.cap, queries[r].sink);

    // Together over the positions that all rows see, and each row alone before and after them. Giving the others a
    // weight of zero instead would let a NaN there reach earlier tokens.
    int shared_end = earliest.end, shared_begin = std::min(latest.begin, shared_end);
    auto add_alone = [&](int r, int from, int to) {
      from = std::max(from, queries[r].begin);
      if (from < to) add_values<1>(weights + r * stride, stride, pages, from, to, sums + r * width_);
    };
    std::fill_n(sums, ROWS * width_, 0.f);
    for (int r = 0; r < ROWS; r++) add_alone(r, 0, shared_begin);
    add_values<ROWS>(weights, stride, pages, shared_begin, shared_end, sums);
    for (int r = 0; r < ROWS; r++) {
      add_alone(r, shared_end, queries[r].end);
      for (int d = 0; d < head_size; d++) queries[r].out[d] = sums[r * width_ + d] / totals[r];
    }
  }

  // Scores whole tiles of positions. Those that a row does not see are junk, which `exponentiate` masks.
  template <int ROWS>
  __attribute__((noinline)) void score(const float* q, const Pages& pages, int length, float* scores,
                                       size_t stride) const {
    constexpr int VECTORS = tile_vectors(ROWS), POSITIONS = VECTORS * LANES;
    auto block_at = [&](int position) {
      return pages.keys + pages.table[std::min(position, length - 1) / PAGE] * block_size();
    };
    for (int first = 0; first < length; first += POSITIONS) {
      const T* columns[VECTORS];
      for (int v = 0; v < VECTORS; v++)
        columns[v] = block_at(first + v * LANES) + (first + v * LANES) % PAGE * PER_WORD<T>;
      Tile<ROWS, VECTORS> tile;
      const char* ahead[tile.LINES];
      for (int i = 0; i < tile.LINES; i++) ahead[i] = block_ahead(pages, first / PAGE + i);
      tile.accumulate(q, width_, columns, PAGE, 0, head_size, ahead);
#pragma GCC unroll 32
      for (int i = 0; i < ROWS * VECTORS; i++)
        store(scores + i / VECTORS * stride + first + i % VECTORS * LANES, tile.sums[i / VECTORS][i % VECTORS]);
    }
  }

  // sums[r] += weights[r][p] * value[p] for p in [from, to).
  template <int ROWS>
  __attribute__((noinline)) void add_values(const float* weights, size_t stride, const Pages& pages, int from, int to,
                                            float* sums) const {
    constexpr int VECTORS = tile_vectors(ROWS);
    for (int first = 0; first < width_; first += VECTORS * LANES) {
      int dimensions[VECTORS];  // a tile that overhangs the head repeats its last vector
      for (int v = 0; v < VECTORS; v++) dimensions[v] = std::min(first + v * LANES, width_ - LANES);
      Tile<ROWS, VECTORS> tile;
#pragma GCC unroll 32
      for (int i = 0; i < ROWS * VECTORS; i++)
        tile.sums[i / VECTORS][i % VECTORS] = load(sums + i / VECTORS * width_ + dimensions[i % VECTORS]);
      for (int position = from, end; position < to; position = end) {
        end = std::min(to, (position / PAGE + 1) * PAGE);
        const T* block = pages.values + pages.table[position / PAGE] * block_size();
        const T* columns[VECTORS];
        for (int v = 0; v < VECTORS; v++) columns[v] = block + dimensions[v] * PER_WORD<T>;
        // A part each of several blocks, since one stream alone keeps too few reads in flight.
        const char* ahead[tile.LINES];
        int page = position / PAGE, part = page % tile.LINES;
        for (int i = 0; i < tile.LINES; i++)
          ahead[i] = block_ahead(pages, pages.count + page - part + i) + (first + part * 16) * PAGE * sizeof(T);
        tile.accumulate(weights + page * PAGE, stride, columns, width_, position % PAGE, end - page * PAGE, ahead);
      }
#pragma GCC unroll 32
      for (int i = 0; i < ROWS * VECTORS; i++)
        store(sums + i / VECTORS * width_ + dimensions[i % VECTORS], tile.sums[i / VECTORS][i % VECTORS]);
    }
  }

  ThreadPool& pool_;
  const int width_;  // head_size, padded to whole vectors
  std::shared_ptr<char> storage_;
};

}  // namespace ISA
