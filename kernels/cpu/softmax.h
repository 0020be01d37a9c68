// From one query's scores to its weights, for every kind of attention (docs/arithmetic.md, 6).
#pragma once

#include "activation.h"
#include "batch.h"

namespace ISA {

// Turns the scores in [begin, end) into e^(score - max) and returns their total, with the sink's. The others, up to a
// whole vector, become zero. A cap of 0 is none, and a sink of -inf weighs nothing. Pages are `page_stride` apart.
inline float exponentiate(float* scores, int begin, int end, float cap, float sink, size_t page_stride = PAGE) {
  auto at = [=](unsigned position) { return scores + position / PAGE * page_stride + position % PAGE; };
  if (cap > 0)
    for (int i = 0; i < end; i += LANES) store(at(i), soft_cap(load(at(i)), cap));
  auto mask = [&](int i) {
    Ints positions = lane_numbers() + i;
    store(at(i), ((positions >= begin) & (positions < end)) ? load(at(i)) : splat(-INF));
  };
  for (int i = 0; i < begin; i += LANES) mask(i);
  mask((end - 1) / LANES * LANES);
  Floats tops = splat(sink);
  for (int i = 0; i < end; i += LANES) tops = larger(tops, load(at(i)));
  float top = max_lane(tops);
  float total = lane_sum(end, [at, top](int i, Floats totals) {
    Floats weights = exp_nonpositive(load(at(i)) - top);
    store(at(i), weights);
    return totals + weights;
  });
  return total + exp_nonpositive(splat(sink - top))[0];
}

}  // namespace ISA
