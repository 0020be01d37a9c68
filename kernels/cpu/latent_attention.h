// Latent attention in its absorbed form: all heads share one key for each position, and the key's latent part is also
// the value. So a position is stored once. Its sums are those of any attention (docs/arithmetic.md, 6.3).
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

template <class T>
class LatentAttention {
 public:
  const int layers, heads, rotary_size, rank, pages;

  // The fields are described in kernels/interface.py.
  struct Inputs {
    const float *rotary, *absorbed, *keys, *rotations;
    float scale;
  };

  LatentAttention(ThreadPool& pool, int layers, int heads, int rotary_size, int rank, int pages)
      : layers(layers),
        heads(heads),
        rotary_size(rotary_size),
        rank(rank),
        pages(pages),
        pool_(pool),
        size_(rotary_size + rank),
        value_width_(round_up(rank, LANES)),
        width_(round_up(rotary_size + value_width_, LANES)),
        storage_(map_zeroed(size_t(layers) * pages * block_size() * sizeof(T))) {}

  void copy_page(int from, int to) {
    for (int layer = 0; layer < layers; layer++)
      std::memmove(block(layer, to), block(layer, from), block_size() * sizeof(T));
  }

  int places() const { return pages; }
  size_t plain_size() const { return size_t(layers) * PAGE * size_; }

  // plain: [layers][PAGE][size_].
  template <class Plain>
  void transfer(int page, Plain* plain) {
    for (int layer = 0; layer < layers; layer++, plain += PAGE * size_)
      transfer_rows(block(layer, page), width_, plain, size_);
  }

  // y: [rows][heads][rank].
  void apply(int layer, const Batch& batch, const Inputs& in, float* y) {
    for_each_row(pool_, batch.tokens.size(), [&](size_t row) { store_row(layer, batch, row, in); });
    std::vector<Task> tasks;
    for (const auto& span : batch.spans)
      for (int first = 0, all = span.rows * heads; first < all; first += QUERIES)
        tasks.push_back({layer, &span, first, std::min(QUERIES, all - first)});
    // With too few tasks to go round, as for one stream, the threads share each task's positions and dimensions.
    if (int threads = pool_.threads(); int(tasks.size()) < threads)
      for (const Task& task : tasks) attend(task, in, y, threads, [&](const auto& part) { pool_.run(threads, part); });
    else
      pool_.run(tasks.size(), [&](int task) { attend(tasks[task], in, y, 1, [](const auto& part) { part(0); }); });
  }

 private:
  static constexpr int QUERIES = 48;                       // of a task. They share the widening of each page
  static constexpr int POSITIONS = std::max(LANES, 8);     // of a tile of scores, whose lanes are queries
  static constexpr int VECTORS = tile_vectors(TILE_ROWS);  // of a tile of values
  static constexpr int RUN = 8 * PAGE;                     // positions that stay in L2 while all queries pass by

  // Some consecutive queries of a span, counted through its rows' heads.
  struct Task {
    int layer;
    const Batch::Span* span;
    int first, count;
  };

  // A page is one block of [PAGE][width_].
  size_t block_size() const { return size_t(PAGE) * width_; }
  T* block(int layer, int page) const {
    return reinterpret_cast<T*>(storage_.get()) + (size_t(layer) * pages + page) * block_size();
  }
  const T* block_at(const Task& task, int position) const {
    return block(task.layer, task.span->pages[position / PAGE]);
  }
  int end_of(const Task& task, int query) const { return task.span->start + (task.first + query) / heads + 1; }
  size_t index_of(const Task& task, int query) const {
    return size_t(task.span->first_row) * heads + task.first + query;
  }

  void store_row(int layer, const Batch& batch, size_t row, const Inputs& in) {
    const Batch::Span& span = batch.spans[batch.span_of_row[row]];
    int position = batch.positions[row];
    if (position < span.stored) return;
    float* key = scratch<float, Inputs>(size_);
    std::copy_n(in.keys + row * size_, size_, key);
    rotate(key, in.rotations + row * rotary_size, rotary_size);
    T* stored = block(layer, span.pages[position / PAGE]);
    for (int d = 0; d < size_; d++) stored[block_index<T>(position % PAGE, d, width_)] = narrow<T>(key[d]);
  }

  // `share(part)` calls part(0) .. part(parts - 1).
  template <class Share>
  void attend(const Task& task, const Inputs& in, float* y, int parts, Share share) const {
    size_t lanes = round_up(task.count, LANES), used = ceil_div(end_of(task, task.count - 1), PAGE);
    size_t stride = used * PAGE + 16;  // the extra line keeps the rows out of one cache set
    float* queries = scratch<float, Task>(lanes * (size_ + stride + value_width_));
    float *weights = queries + lanes * size_, *sums = weights + lanes * stride, totals[QUERIES];
    auto cut = [parts](int count, int part) { return int(int64_t(count) * part / parts); };

    read_queries(task, in, queries);
    share([&](int part) { score(task, queries, cut(used, part), cut(used, part + 1), weights, stride); });
    share([&](int part) {
      for (int q = cut(task.count, part); q < cut(task.count, part + 1); q++) {
        totals[q] = exponentiate(weights + q * stride, 0, end_of(task, q), 0, -INF);
        std::fill_n(sums + q * value_width_, value_width_, 0.f);
      }
    });
    share([&, strips = ceil_div(value_width_, VECTORS * LANES)](int part) {
      weigh(task, weights, stride, cut(strips, part), cut(strips, part + 1), sums);
    });
    for (int q = 0; q < task.count; q++)
      for (int d = 0; d < rank; d++) y[index_of(task, q) * rank + d] = sums[q * value_width_ + d] / totals[q];
  }

  // Rotated and scaled, into [vectors of queries][size_][LANES].
  void read_queries(const Task& task, const Inputs& in, float* queries) const {
    float* rotary = scratch<float, Inputs>(rotary_size);
    std::fill_n(queries + task.count / LANES * LANES * size_, task.count % LANES ? LANES * size_ : 0, 0.f);
    for (int q = 0; q < task.count; q++) {
      size_t index = index_of(task, q);
      std::copy_n(in.rotary + index * rotary_size, rotary_size, rotary);
      rotate(rotary, in.rotations + index / heads * rotary_size, rotary_size);
      float* column = queries + q / LANES * LANES * size_ + q % LANES;
      for (int d = 0; d < rotary_size; d++) column[d * LANES] = rotary[d] * in.scale;
      for (int d = 0; d < rank; d++) column[(rotary_size + d) * LANES] = in.absorbed[index * rank + d] * in.scale;
    }
  }

  // A page's keys in float32, as [width_ / LANES][PAGE][LANES]. A tile then finds them at constant offsets.
  void widen_page(const T* page, float* keys) const {
    for (int position = 0; position < PAGE; position += PER_WORD<T>)
      for (int d = 0; d < width_; d += LANES) {
        Words words = load<Words>(page + block_index<T>(position, d, width_));
        float* to = keys + d * PAGE + position * LANES;
        if constexpr (PER_WORD<T> == 2) store(to + LANES, (Floats)(words & 0xffff0000u));
        store(to, (Floats)(PER_WORD<T> == 2 ? words << 16 : words));
      }
  }

  // Scores whole pages. The positions that a query does not see are junk, which `exponentiate` masks.
  __attribute__((noinline)) void score(const Task& task, const float* queries, int first_page, int end_page,
                                       float* scores, size_t stride) const {
    float* keys = scratch<float, LatentAttention>(block_size());
    for (int page = first_page; page < end_page; page++) {
      widen_page(block_at(task, page * PAGE), keys);
      auto ahead = reinterpret_cast<const char*>(block_at(task, std::min(page + 1, end_page - 1) * PAGE));
      for (int q = 0; q < task.count; q += LANES)
        for (int first = 0; first < PAGE; first += POSITIONS) {
          const float* columns[] = {queries + q * size_};
          Tile<POSITIONS, 1> tile;
          for (size_t d = 0, size = size_; d < size; d++) {
            prefetch_to_l2(ahead + d * PAGE * sizeof(T));
            tile.add_word(keys + d / LANES * LANES * PAGE + first * LANES + d % LANES, LANES, columns, d * LANES);
          }
          Words squares[POSITIONS / LANES][LANES];
#pragma GCC unroll 16
          for (int i = 0; i < POSITIONS; i++) squares[i / LANES][i % LANES] = (Words)tile.sums[i][0];
          for (int s = 0; s < POSITIONS / LANES; s++) {
            transpose(squares[s]);
            for (int i = 0; i < LANES; i++)
              store(scores + (q + i) * stride + page * PAGE + first + s * LANES, (Floats)squares[s][i]);
          }
        }
    }
  }

  // Adds up the values in some strips of dimensions: together over the positions that a tile's queries all see, and
  // then each alone. Giving the others a weight of zero instead would let a NaN there reach earlier tokens.
  void weigh(const Task& task, const float* weights, size_t stride, int first_strip, int end_strip, float* sums) const {
    int tiles = ceil_div(task.count, TILE_ROWS);
    for (int from = 0; from < end_of(task, task.count - 1); from += RUN)
      for (int strip = first_strip; strip < end_strip; strip++)
        for (int tile = 0; tile < tiles; tile++) {
          int first = task.count * tile / tiles, end = task.count * (tile + 1) / tiles;
          int shared = std::clamp(end_of(task, first), from, from + RUN);
          auto add = [&]<int ROWS>(int q, int begin, int to) {
            if (begin < to)
              add_values<ROWS>(task, weights + q * stride, stride, begin, to, strip, sums + q * value_width_);
          };
          with_rows(end - first, [&]<int ROWS>() { add.template operator()<ROWS>(first, from, shared); });
          for (int q = first + 1; q < end; q++)
            add.template operator()<1>(q, shared, std::min(end_of(task, q), from + RUN));
        }
  }

  // sums[r] += weights[r][p] * value[p] for p in [from, to), in one strip of dimensions.
  template <int ROWS>
  __attribute__((noinline)) void add_values(const Task& task, const float* weights, size_t stride, int from, int to,
                                            int strip, float* sums) const {
    int dimensions[VECTORS];  // a strip that overhangs the latent repeats its last vector
    for (int v = 0; v < VECTORS; v++) dimensions[v] = std::min((strip * VECTORS + v) * LANES, value_width_ - LANES);
    Tile<ROWS, VECTORS> tile;
#pragma GCC unroll 32
    for (int i = 0; i < ROWS * VECTORS; i++)
      tile.sums[i / VECTORS][i % VECTORS] = load(sums + i / VECTORS * value_width_ + dimensions[i % VECTORS]);
    for (int position = from, end; position < to; position = end) {
      int first = position / PAGE * PAGE;
      end = std::min(to, first + PAGE);
      const T* columns[VECTORS];
      for (int v = 0; v < VECTORS; v++)
        columns[v] = block_at(task, first) + (rotary_size + dimensions[v]) * PER_WORD<T>;
      // Between them, the strips fetch this page's counterpart in the next run.
      auto next = reinterpret_cast<const char*>(block_at(task, std::min(first + RUN, end_of(task, 0) - 1)));
      const char* ahead[tile.LINES];
      for (int i = 0; i < tile.LINES; i++) ahead[i] = next + (strip * VECTORS * LANES + i * 16) * PAGE * sizeof(T);
      tile.accumulate(weights + first, stride, columns, width_, position - first, end - first, ahead);
    }
#pragma GCC unroll 32
    for (int i = 0; i < ROWS * VECTORS; i++)
      store(sums + i / VECTORS * value_width_ + dimensions[i % VECTORS], tile.sums[i / VECTORS][i % VECTORS]);
  }

  ThreadPool& pool_;
  const int size_;                 // of a key
  const int value_width_, width_;  // the latent and the key, padded to whole vectors
  std::shared_ptr<char> storage_;
};

}  // namespace ISA
