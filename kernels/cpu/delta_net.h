// The gated delta-net: a short convolution, and then a recurrence on a matrix for each head (docs/arithmetic.md, 6.4).
//
// Prefill and decode are the same code. A state's columns never meet, so lanes run across them, and a strip of them
// stays in L1 while all of a span's rows go through it.
#pragma once

#include <utility>
#include <vector>

#include "batch.h"
#include "contents.h"
#include "elementary.h"
#include "memory.h"
#include "thread_pool.h"

namespace ISA {

// The fields of both are described in kernels/interface.py.
struct DeltaShape {
  int key_heads, value_heads, key_size, value_size, taps;
};

struct DeltaWeights {
  const float *convolution, *log_rates, *step_biases;
};

class DeltaNet : public DeltaShape {
 public:
  const int layers, slots, channels, columns;  // `columns` is the width of x

  DeltaNet(ThreadPool& pool, int layers, const DeltaShape& shape, int slots)
      : DeltaShape(shape),
        layers(layers),
        slots(slots),
        channels(2 * key_heads * key_size + value_heads * value_size),
        columns(channels + 2 * value_heads),
        pool_(pool),
        strips_(ceil_div(value_size, STRIP)),
        matrices_size_(size_t(value_heads) * strips_ * strip_size()),
        state_size_(matrices_size_ + round_up(size_t(taps - 1) * channels, 16)),
        storage_(map_zeroed((size_t(slots) * layers + 1) * state_size_ * sizeof(float))) {}

  int places() const { return slots; }
  size_t plain_size() const {
    return size_t(value_heads) * layers * (key_size * value_size + (taps - 1) * (2 * key_size + value_size));
  }

  // plain: [value_heads][layers], each a matrix of [key_size][value_size] and then [taps - 1][query, key, value].
  template <class Plain>
  void transfer(int slot, Plain* plain) {
    auto next = [&](float* stored, int count) { transfer_run(stored, std::exchange(plain, plain + count), count); };
    for (int head = 0; head < value_heads; head++)
      for (int layer = 0, key_head = head / (value_heads / key_heads); layer < layers; layer++) {
        float *matrix = state(layer, slot) + head * strips_ * strip_size(), *last = state(layer, slot) + matrices_size_;
        for (int key = 0; key < key_size; key++)
          for (int strip = 0; strip < strips_; strip++)
            next(matrix + strip * strip_size() + key * STRIP, std::min(STRIP, value_size - strip * STRIP));
        for (int tap = 0; tap < taps - 1; tap++, last += channels) {
          next(last + key_head * key_size, key_size);
          next(last + (key_heads + key_head) * key_size, key_size);
          next(last + 2 * key_heads * key_size + head * value_size, value_size);
        }
      }
  }

  // x: [rows][columns]. y: [rows][value_heads][value_size].
  void apply(int layer, const Batch& batch, const float* x, const DeltaWeights& weights, float* y) {
    size_t rows = batch.tokens.size();
    Mixed mixed{scratch<float, Mixed>(rows * (key_heads * pair_size() + value_heads * value_stride())), nullptr, rows};
    mixed.values = mixed.pairs + rows * key_heads * pair_size();
    int runs = ceil_div(rows, MIXED_AT_ONCE);
    pool_.run(runs * key_heads, [&](int task) {
      size_t first = task / key_heads * MIXED_AT_ONCE;
      for (size_t row = first; row < std::min(rows, first + MIXED_AT_ONCE); row++)
        mix(layer, batch.spans[batch.span_of_row[row]], row, task % key_heads, x, weights, mixed);
    });
    // By head first, so that the threads have as much of a long span each.
    int spans = batch.spans.size();
    pool_.run(value_heads * spans, [&](int task) {
      const Batch::Span &span = batch.spans[task % spans], &next = batch.spans[(task + 1) % spans];
      int head = task / spans;
      if (head == 0) save_inputs(layer, span, x);
      for (int strip = 0; strip < strips_ && span.rows; strip++) {
        bool last = strip + 1 == strips_;
        size_t following = last ? (task + 1) / spans % value_heads * strips_ : head * strips_ + strip + 1;
        recur(layer, span, head, strip, mixed, state(layer, (last ? next : span).state) + following * strip_size(), y);
      }
    });
  }

 private:
  static constexpr int VECTORS = 2, STRIP = VECTORS * LANES;
  static constexpr int MIXED_AT_ONCE = 8;  // rows

  // What the recurrence reads, head by head.
  struct Mixed {
    float* pairs;   // [key_heads][rows]: the query, and then the key
    float* values;  // [value_heads][rows]: the value in whole strips, and then the decay and beta
    size_t rows;
  };

  size_t pair_size() const { return 2 * key_size; }
  size_t value_stride() const { return strips_ * STRIP + 2; }
  size_t strip_size() const { return size_t(key_size) * STRIP; }

  // [value_heads][strips_][key_size][STRIP], and then the last inputs as [taps - 1][channels]. Slot -1 stays zero.
  float* state(int layer, int slot) const {
    return reinterpret_cast<float*>(storage_.get()) + (slot < 0 ? 0 : 1 + size_t(slot) * layers + layer) * state_size_;
  }

  // The convolution's input, `at` rows after the span's first. Those before it are in its state.
  const float* input(int layer, const Batch::Span& span, const float* x, int at) const {
    if (at >= 0) return x + size_t(span.first_row + at) * columns;
    return state(layer, span.state) + matrices_size_ + size_t(taps - 1 + at) * channels;
  }

  void save_inputs(int layer, const Batch::Span& span, const float* x) const {
    for (auto [position, slot] : span.saves)
      for (int tap = 0; tap < taps - 1; tap++)
        std::copy_n(input(layer, span, x, position - span.start - (taps - 1) + tap), channels,
                    state(layer, slot) + matrices_size_ + size_t(tap) * channels);
  }

  // One row's inputs to the recurrence, for a key head and its value heads.
  void mix(int layer, const Batch::Span& span, size_t row, int key_head, const float* x, const DeltaWeights& weights,
           const Mixed& mixed) const {
    const float** seen = scratch<const float*, DeltaWeights>(taps);
    for (int tap = 0; tap < taps; tap++)
      seen[tap] = input(layer, span, x, int(row) - span.first_row - (taps - 1) + tap);
    auto convolve = [&](int first, int count, float* out) {
      for (int i = 0; i < count; i += LANES) {
        Floats sum{};
        for (int tap = 0; tap < taps; tap++)
          sum = multiply_add(load_up_to(weights.convolution + tap * channels + first + i, count - i),
                             load_up_to(seen[tap] + first + i, count - i), sum);
        store_up_to(out + i, sum * sigmoid(sum), count - i);
      }
    };
    float *query = mixed.pairs + (key_head * mixed.rows + row) * pair_size(), *key = query + key_size;
    convolve(key_head * key_size, key_size, query);
    convolve((key_heads + key_head) * key_size, key_size, key);
    normalise(query, 1 / __builtin_sqrtf(key_size));
    normalise(key, 1);

    const float* logits = x + row * columns + channels;
    for (int group = value_heads / key_heads, head = key_head * group; head < (key_head + 1) * group; head++) {
      float *value = mixed.values + (head * mixed.rows + row) * value_stride(), *gates = value + strips_ * STRIP;
      convolve(2 * key_heads * key_size + head * value_size, value_size, value);
      std::fill(value + value_size, gates, 0.f);
      gates[0] = decay(logits[value_heads + head] + weights.step_biases[head], weights.log_rates[head]);
      gates[1] = sigmoid(splat(logits[head]))[0];
    }
  }

  void normalise(float* head, float length) const {
    float squares = lane_sum(key_size, [&](int i, Floats sums) {
      Floats part = load_up_to(head + i, key_size - i);
      return multiply_add(part, part, sums);
    });
    float scale = length / __builtin_sqrtf(squares + 1e-6f);
    for (int i = 0; i < key_size; i++) head[i] *= scale;
  }

  // e^(-e^log_rate * softplus(step)). A tiny one is zero, since it would fill the state with denormals, which are slow.
  static float decay(float step, float log_rate) {
    Floats powers = exp_nonpositive(Floats{-std::abs(step), -std::abs(log_rate)});
    float softplus = (step < 0 ? 0 : step) + float(logarithm(1. + powers[0]));
    float exponent = (log_rate < 0 ? powers[1] : 1 / powers[1]) * softplus;
    return exponent > 40 ? 0 : exp_nonpositive(splat(-exponent))[0];
  }

  // Takes a span through one strip of a head's state. Meanwhile it fetches the strip that is `ahead`.
  __attribute__((noinline)) void recur(int layer, const Batch::Span& span, int head, int strip, const Mixed& mixed,
                                       const float* ahead, float* y) const {
    size_t offset = (head * strips_ + strip) * strip_size(), size = key_size;
    const float* query = mixed.pairs + (head / (value_heads / key_heads) * mixed.rows + span.first_row) * pair_size();
    const float* value = mixed.values + (head * mixed.rows + span.first_row) * value_stride();
    const float* from = state(layer, span.state) + offset;
    float* unsaved = scratch<float, DeltaNet>(strip_size());
    auto save = span.saves.begin();

    Floats recalled[VECTORS] = {};  // what the state gives for the next key
    for (size_t i = 0; i < size; i++)
      for (int v = 0; v < VECTORS; v++)
        recalled[v] = multiply_add(splat(query[size + i]), load(from + i * STRIP + v * LANES), recalled[v]);

    for (int at = 0; at < span.rows; at++, query += pair_size(), value += value_stride()) {
      const float *key = query + size, *next_key = at + 1 < span.rows ? key + pair_size() : key;
      bool saved = save != span.saves.end() && save->first == span.start + at + 1;
      float* to = saved ? state(layer, save++->second) + offset : unsaved;
      Floats kept = splat(value[strips_ * STRIP]), deltas[VECTORS], outputs[VECTORS] = {};
      for (int v = 0; v < VECTORS; v++) {
        deltas[v] = (load(value + strip * STRIP + v * LANES) - kept * recalled[v]) * value[strips_ * STRIP + 1];
        recalled[v] = Floats{};
      }
      auto update = [&]<bool FETCHING>() {
        for (size_t i = 0; i < size; i++)
#pragma GCC unroll 2
          for (int v = 0; v < VECTORS; v++) {
            size_t place = i * STRIP + v * LANES;
            if constexpr (FETCHING) prefetch_to_l2(reinterpret_cast<const char*>(ahead + place));
            Floats cells = multiply_add(splat(key[i]), deltas[v], kept * load(from + place));
            store(to + place, cells);
            outputs[v] = multiply_add(splat(query[i]), cells, outputs[v]);
            recalled[v] = multiply_add(splat(next_key[i]), cells, recalled[v]);
          }
      };
      at == 0 ? update.template operator()<true>() : update.template operator()<false>();
      float* out = y + (size_t(span.first_row + at) * value_heads + head) * value_size;
      for (int v = 0, column = strip * STRIP; v < VECTORS && column < value_size; v++, column += LANES)
        store_up_to(out + column, outputs[v], value_size - column);
      from = to;
    }
  }

  ThreadPool& pool_;
  const int strips_;  // of one head
  const size_t matrices_size_, state_size_;
  std::shared_ptr<char> storage_;
};

}  // namespace ISA
