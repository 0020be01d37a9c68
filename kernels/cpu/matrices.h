// Packed matrices and their product with rows: all that a linear layer and experts share (docs/arithmetic.md, 3).
#pragma once

#include <span>
#include <vector>

#include "activation.h"
#include "matmul_plan.h"
#include "prefetch.h"
#include "strips.h"
#include "thread_pool.h"

namespace ISA {

// Where a layer lies, for the one before it to prefetch from. It is never read through, so it may outlive the layer.
struct PrefetchTarget {
  const char* start;
  size_t strip_bytes;
  int strips, count;  // of one matrix, and of the matrices
};

// The layers of one model, which most likely run in the order in which they were packed.
struct WeightArena {
  bool compressed;
  Arena arena = {};
  std::shared_ptr<PrefetchTarget> after_last = {};
};

// `count` matrices of one shape, each with a bias, and their activation. They are zero until they are written.
template <class T>
class Matrices {
 public:
  // Each is [rows][depth]. If it is gated, the gate's rows come first, then as many others.
  Matrices(ThreadPool& pool, WeightArena& weights, int count, int rows, int depth, Activation activation)
      : pool_(pool),
        activation_(activation),
        count_(count),
        inputs_(depth),
        outputs_(rows >> gated()),
        strips_(ceil_div(round_up(outputs_, LANES) << gated(), STRIP)),
        weights_(weights.arena, size_t(strips_) * count, round_up(depth, BLOCK), weights.compressed),
        next_(new PrefetchTarget(as_target())),
        bias_(count * strips_ * STRIP) {
    if (weights.after_last) *weights.after_last = *next_;
    weights.after_last = next_;
  }

  int count() const { return count_; }
  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }
  int rows() const { return count_ * outputs_ << gated(); }  // of all the matrices, one under the other

  // Replaces `count` rows from `first` on.
  template <class Source>
  void write_weight(int first, const Source* weight, int count) {
    struct Run {  // of rows whose columns share a vector
      int column, row, rows;
    };
    std::vector<Run> runs;
    for (int row = 0; row < count; runs.back().rows++, row++)
      if (int column = column_of(first + row); row == 0 || column % LANES == 0) runs.push_back({column, row, 0});
    std::ranges::sort(runs, {}, &Run::column);
    std::vector<size_t> starts;  // of each strip's runs
    for (size_t i = 0; i < runs.size(); i++)
      if (i == 0 || runs[i].column / STRIP != runs[i - 1].column / STRIP) starts.push_back(i);
    starts.push_back(runs.size());
    pool_.run(starts.size() - 1, [&](int task) {
      weights_.edit(runs[starts[task]].column / STRIP, [&](T* plain) {
        for (auto [column, row, rows] : std::span(runs).subspan(starts[task], starts[task + 1] - starts[task]))
          write_columns<PANEL>(plain + weights_.column_at(column % STRIP), weight + size_t(row) * inputs_, rows,
                               inputs_);
      });
    });
  }

  void write_bias(int first, const float* bias, int count) {
    for (int row = 0; row < count; row++) bias_[column_of(first + row)] = bias[row];
  }

  // Reads rows of the weight back, so that an embedding and a tied vocabulary head are stored once.
  void look_up(const int* ids, int count, float* y) const {
    for_each_row(pool_, count, [&](size_t i) {
      int column = column_of(ids[i]);
      weights_.read_column(column / STRIP, column % STRIP, inputs_, y + i * inputs_);
    });
  }

 protected:
  // y = activation(x W^T + bias + added) + residual, in one job for all the matrices that have rows. Those two may be
  // null.
  void multiply(const float* x, const Grouping& grouping, const float* added, const float* residual, float* y) const {
    static std::atomic<uint64_t> jobs;
    int most_tiles = std::max<int>(48 / MOST_ROWS, BAND_BYTES / (MOST_ROWS * weights_.depth * sizeof(X)));
    const Job job{
        ++jobs, x, grouping, added, residual, y, {grouping.starts, count_, MOST_ROWS, most_tiles, pool_.threads()}};
    for (int thread = 1; thread < pool_.threads(); thread++)
      if (const char* start = first_strip_of_next(job.plan, thread)) pool_.read_ahead(thread, start);
    pool_.run(job.plan.bands.size() * strips_, [&](int task) { run_task(job, task); });
  }

  ThreadPool& pool_;

 private:
  using X = Input<T>;
  static constexpr int MOST_ROWS = Strips<T>::MOST_ROWS, PANEL = Strips<T>::PANEL, STRIP = Strips<T>::WIDTH;
  static constexpr size_t NEAR = 8192;  // bytes, which is enough to cover the wait for memory

  struct Job {
    uint64_t number;
    const float* x;
    Grouping grouping;
    const float* added;  // with a gate, its rows are twice as long
    const float* residual;
    float* y;
    Plan plan;
  };

  // One task's strip.
  struct Strip {
    int number, first_column;  // among all strips, and in its own matrix
    T* plain;
    bool once;  // one pass of one tile is all that reads it
    Prefetch ahead;
  };

  static constexpr int vectors(int rows) { return std::min(tile_vectors(rows), STRIP / LANES); }
  bool gated() const { return is_gated(activation_); }
  PrefetchTarget as_target() const { return {weights_.start(0), weights_.bytes, strips_, count_}; }

  // A vector of gate columns lies beside the vector that it gates, so that one tile holds both.
  int column_of(int row) const {
    int each = outputs_ << gated(), start = row / each * strips_ * STRIP, output = row % outputs_;
    return start + (gated() ? (output / LANES * 2 + row % each / outputs_) * LANES + output % LANES : output);
  }

  static const char* strip_of(const PrefetchTarget& layer, const Plan& plan, int task) {
    int matrix = layer.count > 1 ? plan.bands[task / layer.strips].matrix : 0;
    return layer.start + (matrix * layer.strips + task % layer.strips) * layer.strip_bytes;
  }

  // Where a thread will begin in the next layer, or null.
  const char* first_strip_of_next(const Plan& plan, int thread) const {
    if (next_->count == 1) return strip_of(*next_, plan, pool_.first_task(thread, next_->strips));
    // Experts most likely have the routes of the experts before them. After anything else, nobody knows which will run.
    if (next_->count != count_ || plan.bands.empty()) return nullptr;
    return strip_of(*next_, plan, pool_.first_task(thread, plan.bands.size() * next_->strips));
  }

  // What the thread that has this task will read next. After its last, that is its first strip of the next layer.
  const char* strip_after(const Plan& plan, int task) const {
    int tasks = plan.bands.size() * strips_, thread = pool_.owner(task, tasks);
    if (task + 1 < pool_.first_task(thread + 1, tasks)) return strip_of(as_target(), plan, task + 1);
    const char* next = first_strip_of_next(plan, thread);
    return next ? next : strip_of(as_target(), plan, task);
  }

  // Each thread packs a band for itself. That needs no job of its own, and the result is in the cache that reads it.
  const X* packed_band(const Job& job, const Band& band) const {
    thread_local std::pair<uint64_t, int> held;
    const std::vector<int>& tiles = job.plan.tiles;
    int first = tiles[band.first], end = tiles[band.end];
    X* packed = scratch<X, Matrices>((end - first) * weights_.depth);
    if (held == std::pair(job.number, first)) return packed;
    held = {job.number, first};
    auto row = [&](int place) { return job.x + job.grouping.source(std::min(place, end - 1)) * inputs_; };
    for (int tile = band.first; tile < band.end; tile++)
      for (int r = 0, place = tiles[tile], rows = job.plan.rows_of(tile); r < rows; r++)
        pack_input<T>(row(place + r), inputs_, rows, packed + (place - first) * weights_.depth + r * BLOCK,
                      row(place + r + 1));
    return packed;
  }

  void run_task(const Job& job, int task) const {
    const Band band = job.plan.bands[task / strips_];
    const X* x = packed_band(job, band);
    int own = task % strips_, number = band.matrix * strips_ + own, tiles = band.end - band.first;
    bool once = tiles == 1 && vectors(job.plan.rows_of(band.first)) * LANES == STRIP;
    // The tiles take turns to fetch the next strip, so that memory and arithmetic are busy together. A single pass
    // needs only to stay a little ahead of itself.
    const char* ahead = once && READS_IN_ONE_STREAM ? weights_.start(number) + NEAR : strip_after(job.plan, task);
    size_t rounds = tiles * STRIP * weights_.depth * sizeof(T) / Prefetch::BYTES;
    Strip strip{number, own * STRIP, weights_.plain(number), once, {ahead, weights_.bytes, rounds}};

    bool expands = weights_.compressed;
    for (int tile = band.first; tile < band.end; tile++)
      with_rows<MOST_ROWS>(job.plan.rows_of(tile), [&]<int ROWS>() {
        size_t rows[ROWS];  // where each starts in y
        for (int r = 0; r < ROWS; r++) rows[r] = job.grouping.target(job.plan.tiles[tile] + r) * outputs_;
        for (int column = 0; column < STRIP; column += vectors(ROWS) * LANES)
          if (std::exchange(expands, false))
            run_tile<ROWS, Strips<T>::COMPRESSIBLE>(job, x, rows, strip, column);
          else
            run_tile<ROWS, false>(job, x, rows, strip, column);
        x += ROWS * weights_.depth;
      });
  }

  // The first tile to meet a compressed strip expands it as it goes, for itself and for the tiles after it.
  template <int ROWS, bool EXPANDS>
  __attribute__((noinline)) void run_tile(const Job& job, const X* x, const size_t* rows, Strip& strip,
                                          int column) const {
    constexpr int VECTORS = vectors(ROWS), WORDS = BLOCK / PER_WORD<T>, GROUP_DEPTH = Strips<T>::GROUP_DEPTH;
    const float* bias = &bias_[strip.number * STRIP + column];
    int output = (strip.first_column + column) >> gated();
    prefetch_all(bias, VECTORS * LANES);
    for (int r = 0; r < ROWS; r++) {
      prefetch_all<true>(job.y + rows[r] + output, VECTORS * LANES >> gated());
      if (job.residual) prefetch_all(job.residual + rows[r] + output, VECTORS * LANES >> gated());
    }

    typename Strips<T>::Group group;
    const T* columns[VECTORS];
    for (int v = 0; v < VECTORS; v++)
      columns[v] = EXPANDS ? reinterpret_cast<T*>(group + v)
                           : strip.plain + weights_.column_at(column) + weights_.column_at(v * LANES);
    const Compressed stored = EXPANDS ? weights_.as_compressed(strip.number) : Compressed{};
    T* const kept = strip.once ? nullptr : strip.plain;
    Prefetch ahead = strip.ahead;
    Tile<ROWS, VECTORS> tile;
    for (size_t block = 0, blocks = weights_.depth / BLOCK; block < blocks; block++, x += ROWS * BLOCK)
#pragma GCC unroll 16
      for (int word = 0; word < WORDS; word++) {
#pragma GCC unroll 4
        for (int line = word * tile.LINES; line < (word + 1) * tile.LINES; line++) ahead.fetch(line % Prefetch::LINES);
        int k = word * PER_WORD<T>;
        if (size_t number = block * (BLOCK / GROUP_DEPTH) + k / GROUP_DEPTH; EXPANDS && k % GROUP_DEPTH == 0) {
          stored.read(number, group);
          if (kept)
#pragma GCC unroll 4
            for (int i = 0; i < Compressed::GROUP; i++) store_words(kept + weights_.vector_at(number, i), group[i]);
        }
        tile.add_word(x + k, BLOCK, columns, EXPANDS ? k % GROUP_DEPTH * STRIP : (block * BLOCK + k) * PANEL);
      }
    strip.ahead = ahead;

    Floats sums[ROWS * VECTORS];
#pragma GCC unroll 32
    for (int i = 0; i < ROWS * VECTORS; i++)
      sums[i] = tile.sums[i / VECTORS][i % VECTORS] + load(bias + i % VECTORS * LANES);
    finish(job, sums, {rows, ROWS}, VECTORS, output);
  }

  __attribute__((noinline)) void finish(const Job& job, const Floats* sums, std::span<const size_t> rows, int vectors,
                                        int first) const {
    const int outputs = outputs_;
    const float *added = job.added, *residual = job.residual;
    float* y = job.y;
    with_activation(activation_, [&]<Activation KIND>() {
      constexpr int PER_OUTPUT = is_gated(KIND) ? 2 : 1;
      for (int v = 0, output = first; v < vectors && output < outputs; v += PER_OUTPUT, output += LANES)
        for (size_t r = 0; r < rows.size(); r++) {
          Floats value = sums[r * vectors + v], up = sums[r * vectors + v + PER_OUTPUT - 1];
          if (added) {
            const float* own = added + rows[r] * PER_OUTPUT + output;
            value += load_up_to(own, outputs - output);
            up += load_up_to(own + (PER_OUTPUT - 1) * outputs, outputs - output);
          }
          value = activate(KIND, value, up);
          if (residual) value += load_up_to(residual + rows[r] + output, outputs - output);
          store_up_to(y + rows[r] + output, value, outputs - output);
        }
    });
  }

  Activation activation_;
  int count_, inputs_, outputs_;
  int strips_;  // of one matrix
  Strips<T> weights_;
  std::shared_ptr<PrefetchTarget> next_;
  std::vector<float> bias_;
};

}  // namespace ISA
