// RMSNorm and LayerNorm (docs/arithmetic.md, 4).
#pragma once

#include <vector>

#include "simd.h"
#include "thread_pool.h"

namespace ISA {

struct Norm {
  ThreadPool& pool;
  std::vector<float> weight, bias;
  float epsilon;
  bool centred;  // LayerNorm subtracts the mean; RMSNorm does not
  int size;      // of one part of a row; each part is normalised by itself, with its own stretch of the weight
  int first;     // the column at which the weight starts

  // x and y: [rows][columns]. Columns before and after the weight are copied.
  void apply(const float* x, int rows, size_t columns, float* y) const {
    for_each_row(pool, rows, [&](size_t row) {
      const float* in = x + row * columns + first;
      float* out = y + row * columns + first;
      std::copy(in - first, in, out - first);
      for (size_t at = 0; at < weight.size(); at += size) normalise(in + at, &weight[at], &bias[at], out + at);
      std::copy(in + weight.size(), in - first + columns, out + weight.size());
    });
  }

  void normalise(const float* x, const float* weight, const float* bias, float* y) const {
    auto add_values = [&](int i, Floats sums) { return sums + load_up_to(x + i, size - i); };
    float mean = centred ? lane_sum(size, add_values) / size : 0;
    float squares = lane_sum(size, [&](int i, Floats sums) {
      Floats deviation = lane_numbers() < size - i ? load_up_to(x + i, size - i) - mean : Floats{};
      return multiply_add(deviation, deviation, sums);
    });
    float scale = 1 / __builtin_sqrtf(squares / size + epsilon);
    for (int i = 0; i < size; i++) y[i] = (x[i] - mean) * scale * weight[i] + bias[i];
  }
};

}  // namespace ISA
