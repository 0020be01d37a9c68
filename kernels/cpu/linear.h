// y = activation(x W^T + bias) + residual, on weights that are packed once.
// Order of each sum: k = 0, 1, 2, ... from zero, then the bias.
#pragma once

#include <vector>

#include "memory.h"
#include "thread_pool.h"
#include "tile.h"

namespace ISA {

enum class Activation { none, gelu, gated_silu };

template <class T>
class Linear {
 public:
  // weight: [rows][depth]. bias: [rows], or null. For gated_silu, the gate's rows come first, then as many others.
  Linear(ThreadPool& pool, Arena& arena, const T* weight, const float* bias, int rows, int depth, Activation activation)
      : pool_(pool),
        activation_(activation),
        inputs_(depth),
        outputs_(gated() ? rows / 2 : rows),
        depth_(round_up(depth, PER_WORD<T>)),
        strips_(ceil_div(round_up(outputs_, LANES) * (gated() ? 2 : 1), STRIP)),
        storage_(arena.allocate(strips_ * strip_bytes())),
        bias_(strips_ * STRIP) {
    pool.run(ceil_div(rows, STRIP), [&](int task) {
      for (int row = task * STRIP; row < std::min(rows, (task + 1) * STRIP); row++) {
        int column = column_of(row);
        T* packed = column_start(column);
        for (int k = 0; k < depth; k++) packed[block_index<T>(k, 0, PANEL)] = weight[size_t(row) * depth + k];
        if (bias) bias_[column] = bias[row];
      }
    });
  }

  int inputs() const { return inputs_; }
  int outputs() const { return outputs_; }

  // x: [rows][inputs]. y and residual (or null): [rows][outputs].
  void apply(const float* x, int rows, const float* residual, float* y) const {
#ifdef HAS_BF16_DOT
    if constexpr (std::is_same_v<T, bfloat16>) {
      std::unique_ptr<bfloat16[]> rounded(new bfloat16[rows * depth_]);
      for_each_row(pool_, rows, [&, inputs = inputs_](size_t row) {
        bfloat16* out = &rounded[row * depth_];
        out[depth_ - 1] = 0;
        for (int k = 0; k < inputs; k++) out[k] = narrow<bfloat16>(x[row * inputs + k]);
      });
      return multiply(rounded.get(), depth_, rows, residual, y);
    } else
#endif
      multiply(x, inputs_, rows, residual, y);
  }

  // Reads rows of the weight back, so that an embedding and a tied vocabulary head are stored once.
  void look_up(const int* ids, int count, float* y) const {
    for_each_row(pool_, count, [&](size_t i) {
      const T* packed = column_start(column_of(ids[i]));
      for (int k = 0; k < inputs_; k++) y[i * inputs_ + k] = widen(packed[block_index<T>(k, 0, PANEL)]);
    });
  }

 private:
  static constexpr int PANEL = tile_vectors(TILE_ROWS) * LANES;  // columns stored together as one block
  static constexpr int STRIP = tile_vectors(1) * LANES;          // columns of one task
  static constexpr size_t X_BYTES_PER_TASK = 192 << 10;          // stays in L2 while the strips pass by

  bool gated() const { return activation_ == Activation::gated_silu; }
  size_t strip_bytes() const { return STRIP * depth_ * sizeof(T); }

  // A vector of gate columns lies beside the vector that it gates, so that one tile holds both.
  int column_of(int row) const {
    if (!gated()) return row;
    int output = row % outputs_;
    return (output / LANES * 2 + row / outputs_) * LANES + output % LANES;
  }

  T* column_start(int column) const {
    return reinterpret_cast<T*>(storage_.get()) + column / PANEL * PANEL * depth_ + column % PANEL * PER_WORD<T>;
  }

  template <class X>
  void multiply(const X* x, size_t depth, int rows, const float* residual, float* y) const {
    int tiles = ceil_div(rows, TILE_ROWS);
    int tiles_per_task = std::max<int>(8, X_BYTES_PER_TASK / (TILE_ROWS * depth * sizeof(X)));
    int groups = ceil_div(tiles, tiles_per_task);
    pool_.run(groups * strips_, [&](int task) {
      int group = task / strips_, strip = task % strips_;
      int first = tiles * group / groups, end = tiles * (group + 1) / groups;
      // The tiles take turns to fetch the next strip, so that memory and arithmetic are busy together.
      Prefetch ahead{storage_.get() + (strip + 1) * strip_bytes(), 0};
      for (size_t row = first * TILE_ROWS; row < size_t(end) * TILE_ROWS; row += TILE_ROWS) {
        with_rows(std::min<int>(TILE_ROWS, rows - row), [&]<int ROWS>() {
          constexpr int COLUMNS = tile_vectors(ROWS) * LANES;
          ahead.step = ceil_div(COLUMNS * 4, end - first);
          for (int column = strip * STRIP; column < (strip + 1) * STRIP; column += COLUMNS) {
            run_tile<ROWS>(x + row * depth, depth, column, ahead, residual ? residual + row * outputs_ : nullptr,
                           y + row * outputs_);
            ahead.address += ahead.step * (depth_ / PER_WORD<T>);
          }
        });
      }
    });
  }

  template <int ROWS, class X>
  __attribute__((noinline)) void run_tile(const X* x, size_t depth, int column, Prefetch ahead, const float* residual,
                                          float* y) const {
    constexpr int VECTORS = tile_vectors(ROWS);
    const T* start = column_start(column);
    const T* columns[VECTORS];
    for (int v = 0; v < VECTORS; v++)
      columns[v] = start + v * LANES / PANEL * PANEL * depth_ + v * LANES % PANEL * PER_WORD<T>;
    Tile<ROWS, VECTORS> tile;
    tile.accumulate(x, depth, columns, PANEL, depth, ahead);
    Floats sums[ROWS * VECTORS];
#pragma GCC unroll 32
    for (int i = 0; i < ROWS * VECTORS; i++)
      sums[i] = tile.sums[i / VECTORS][i % VECTORS] + load(&bias_[column + i % VECTORS * LANES]);
    finish(sums, ROWS, VECTORS, column, residual, y);
  }

  __attribute__((noinline)) void finish(const Floats* sums, int rows, int vectors, int column, const float* residual,
                                        float* y) const {
    int outputs = outputs_, per_output = gated() ? 2 : 1;
    for (int v = 0; v < vectors; v += per_output) {
      int output = (column + v * LANES) / per_output;
      if (output >= outputs) break;
      for (int r = 0; r < rows; r++) {
        Floats value = activate(&sums[r * vectors + v]);
        size_t at = size_t(r) * outputs + output;
        if (residual) value += load_up_to(residual + at, outputs - output);
        store_up_to(y + at, value, outputs - output);
      }
    }
  }

  ALWAYS_INLINE Floats activate(const Floats* sums) const {
    Floats x = sums[0];
    if (activation_ == Activation::gated_silu) return x * sigmoid(x) * sums[1];
    // GELU's tanh form, with (1 + tanh(u)) / 2 written as sigmoid(2u).
    if (activation_ == Activation::gelu) return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
    return x;
  }

  ThreadPool& pool_;
  Activation activation_;
  int inputs_, outputs_;
  size_t depth_;  // inputs, padded to whole words
  int strips_;
  std::shared_ptr<char> storage_;
  std::vector<float> bias_;
};

}  // namespace ISA
