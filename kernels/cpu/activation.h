// Activations and the soft cap, a vector at a time (docs/arithmetic.md, 2.6, 2.7 and 3.3).
#pragma once

#include "simd.h"

namespace ISA {

enum class Activation { none, gelu, exact_gelu, sigmoid, silu, gated_silu, gated_gelu, gated_clamped_silu };

constexpr bool is_gated(Activation activation) { return activation >= Activation::gated_silu; }

ALWAYS_INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }

// Near zero 1 - e would cancel, so there it is a Taylor series.
ALWAYS_INLINE Floats hyperbolic_tangent(Floats x) {
  Floats a = magnitude(x), e = exp_nonpositive(-2.f * a), series = splat(62.f / 2835);
  for (float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f}) series = multiply_add(series, a * a, splat(term));
  Floats size = a < 0.25f ? a * series : (1.f - e) / (1.f + e);
  return (Floats)((Words)size | ((Words)x & 0x80000000u));
}

ALWAYS_INLINE Floats soft_cap(Floats x, float cap) { return cap * hyperbolic_tangent(x / cap); }

// (1 + erf(x / sqrt(2))) / 2. The polynomial is a minimax fit to the tail's relative error, which it keeps below 1e-7.
ALWAYS_INLINE Floats normal_cdf(Floats x) {
  Floats t = 1.f / (1.f + 0.25f * magnitude(x)), series = splat(0.026534062f);
  for (float term :
       {-0.15681928f, 0.3045761f, -0.2156844f, 0.20878866f, 0.02983502f, 0.10456841f, 0.09839649f, 0.099804915f})
    series = multiply_add(series, t, splat(term));
  Floats tail = series * t * exp_nonpositive(-0.5f * x * x);
  return x < 0.f ? tail : 1.f - tail;
}

// The tanh form, with (1 + tanh(u)) / 2 written as sigmoid(2u).
ALWAYS_INLINE Floats gelu(Floats x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

// `up` is what x gates, if the activation is gated.
ALWAYS_INLINE Floats activate(Activation activation, Floats x, Floats up) {
  switch (activation) {
    case Activation::none:
      break;
    case Activation::gelu:
      return gelu(x);
    case Activation::exact_gelu:
      return x * normal_cdf(x);
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gated_silu:
      return x * sigmoid(x) * up;
    case Activation::gated_gelu:
      return gelu(x) * up;
    case Activation::gated_clamped_silu:
      auto at_most_seven = [](Floats v) { return v > 7.f ? splat(7) : v; };
      x = at_most_seven(x);
      return x * sigmoid(1.702f * x) * (at_most_seven(up < -7.f ? splat(-7) : up) + 1.f);
  }
  return x;
}

// Calls body.operator()<KIND>() with `activation` as a compile-time constant.
template <Activation KIND = Activation::gated_clamped_silu, class Body>
ALWAYS_INLINE void with_activation(Activation activation, Body&& body) {
  if (activation == KIND) return body.template operator()<KIND>();
  if constexpr (KIND != Activation::none) with_activation<Activation{static_cast<int>(KIND) - 1}>(activation, body);
}

}  // namespace ISA
