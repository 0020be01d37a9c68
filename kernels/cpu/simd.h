// Vector helpers. A lane's result never depends on its neighbours or on an address.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#include "isa.h"

namespace ISA {

constexpr float INF = std::numeric_limits<float>::infinity();

template <class Int>
constexpr Int ceil_div(Int a, int b) {
  return (a + b - 1) / b;
}
template <class Int>
constexpr Int round_up(Int a, int b) {
  return ceil_div(a, b) * b;
}

using bfloat16 = uint16_t;

ALWAYS_INLINE float widen(float x) { return x; }
ALWAYS_INLINE float widen(bfloat16 x) { return std::bit_cast<float>(uint32_t{x} << 16); }

template <class T>
ALWAYS_INLINE T narrow(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    uint32_t bits = std::bit_cast<uint32_t>(x);
    uint32_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return x == x ? nearest_even : 0x7fc0;
  }
}

// For all that streams in from memory. A strip of weights is larger than L1, and a Zen 4 reads faster this way.
ALWAYS_INLINE void prefetch_to_l2(const char* address) { __builtin_prefetch(address, 0, 2); }

ALWAYS_INLINE Floats splat(float x) { return x - Floats{}; }

ALWAYS_INLINE Ints lane_numbers() {
  Ints numbers;
  for (int i = 0; i < LANES; i++) numbers[i] = i;
  return numbers;
}

template <class Vector = Floats>
ALWAYS_INLINE Vector load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
ALWAYS_INLINE void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }
ALWAYS_INLINE void store_words(void* to, Words v) { std::memcpy(to, &v, sizeof v); }
ALWAYS_INLINE void store(bfloat16* to, Floats exact) {
  auto halves = __builtin_convertvector((Words)exact >> 16, bfloat16 __attribute__((vector_size(2 * LANES))));
  std::memcpy(to, &halves, sizeof halves);
}

// Each word's high half is narrow<bfloat16> of its float, and its low half is junk.
ALWAYS_INLINE Words round_to_high_halves(Floats x) {
  Words bits = (Words)x;
  return x == x ? bits + 0x7fff + (bits >> 16 & 1) : ~Words{};
}

// For the end of a row, where `count` may be less than a vector. Missing lanes read as zero.
ALWAYS_INLINE Floats load_up_to(const float* from, int count) {
  if (count >= LANES) [[likely]]
    return load(from);
  Floats v{};
  for (int i = 0; i < count; i++) v[i] = from[i];
  return v;
}
ALWAYS_INLINE void store_up_to(float* to, Floats v, int count) {
  if (count >= LANES) [[likely]]
    return store(to, v);
  for (int i = 0; i < count; i++) to[i] = v[i];
}

// Lanes FIRST, FIRST + 2, ... of a and b side by side. Compilers make one shuffle of it.
template <int FIRST>
ALWAYS_INLINE Words every_other(Words a, Words b) {
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return Words{(I < LANES / 2 ? a : b)[(2 * I + FIRST) % LANES]...};
  }(std::make_index_sequence<LANES>());
}

// Each round moves the lowest bit of a word's index in the square to the top.
ALWAYS_INLINE void transpose(Words (&square)[LANES]) {
#pragma GCC unroll 4
  for (int round = 0; round < std::countr_zero(unsigned{LANES}); round++) {
    Words dealt[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) {
      dealt[i] = every_other<0>(square[2 * i], square[2 * i + 1]);
      dealt[LANES / 2 + i] = every_other<1>(square[2 * i], square[2 * i + 1]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) square[i] = dealt[i];
  }
}

ALWAYS_INLINE bool any(Ints mask) { return lane_bits(mask); }

// Calls body(lane) for each lane that is set, in order.
template <class Body>
ALWAYS_INLINE void for_each_lane(Ints mask, Body body) {
  for (unsigned bits = lane_bits(mask); bits; bits &= bits - 1) body(std::countr_zero(bits));
}

ALWAYS_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

// Combines the upper half of the lanes with the lower, until one is left.
template <int HALF = LANES / 2, class Combine>
ALWAYS_INLINE float fold_lanes(Floats v, Combine combine) {
  if constexpr (HALF == 0)
    return v[0];
  else
    return [&]<size_t... I>(std::index_sequence<I...>) {
      return fold_lanes<HALF / 2>(combine(v, __builtin_shufflevector(v, v, (I ^ HALF)...)), combine);
    }(std::make_index_sequence<LANES>());
}

// The sum of `count` terms in 16 lanes, however wide a vector is (docs/arithmetic.md, 2.1).
// add(first, sums) returns `sums` plus the vector of terms from `first` on, with zeros for those past the end.
template <class Add>
ALWAYS_INLINE float lane_sum(int count, Add add) {
  constexpr int WIDTH = 16, VECTORS = WIDTH / LANES;
  Floats sums[VECTORS] = {};
  for (int first = 0; first < count; first += WIDTH)
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; v++)
      if (first + v * LANES < count) sums[v] = add(first + v * LANES, sums[v]);
#pragma GCC unroll 4
  for (int half = VECTORS / 2; half > 0; half /= 2)
    for (int v = 0; v < half; v++) sums[v] += sums[half + v];
  return fold_lanes(sums[0], [](Floats a, Floats b) { return a + b; });
}

// A zero comes out positive, so that it does not matter which lane held which sign.
ALWAYS_INLINE float max_lane(Floats v) {
  return fold_lanes(v, [](Floats a, Floats b) { return larger(a, b); }) + 0.f;
}

// e^x for x <= 0, as 2^n e^r with |r| <= ln(2) / 2 and a Taylor series in r (docs/arithmetic.md, 2.2). NaN stays NaN.
ALWAYS_INLINE Floats exp_nonpositive(Floats x) {
  constexpr float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  constexpr float LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f;
  Floats shifted = multiply_add(x, splat(M_LOG2E), splat(ROUNDER));
  Floats n = shifted - ROUNDER;
  Floats r = multiply_add(n, splat(-LN2_LOW), multiply_add(n, splat(-LN2_HIGH), x));
  Floats series = splat(1.f / 5040);
  for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
    series = multiply_add(series, r, splat(term));
  Floats power = (Floats)(((Words)shifted + 127) << 23);
  return x < -87.f ? Floats{} : series * power;
}

ALWAYS_INLINE Floats sigmoid(Floats x) {
  Floats e = exp_nonpositive((Floats)((Words)x | 0x80000000u));
  return (x < 0.f ? e : splat(1)) / (1.f + e);
}

}  // namespace ISA
