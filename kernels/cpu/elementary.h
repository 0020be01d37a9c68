// The logarithm, sine and cosine in double (docs/arithmetic.md, 2.4 and 2.5). Those of libm vary by version and CPU.
#pragma once

#include <bit>
#include <initializer_list>
#include <numbers>

#include "isa.h"

namespace ISA {

// For a normal x > 0, as x = 2^n m with m near 1, and ln(m) = 2 artanh(s).
inline double logarithm(double x) {
  uint64_t bits = std::bit_cast<uint64_t>(x);
  int n = int(bits >> 52) - 1023;
  double m = std::bit_cast<double>(bits - (uint64_t(n) << 52));
  if (m > std::numbers::sqrt2) m /= 2, n++;
  double s = (m - 1) / (m + 1), series = 1. / 19;
  for (double term : {1. / 17, 1. / 15, 1. / 13, 1. / 11, 1. / 9, 1. / 7, 1. / 5, 1. / 3, 1.})
    series = series * (s * s) + term;
  return n * std::numbers::ln2 + 2 * s * series;
}

struct CosineAndSine {
  double cosine, sine;
};

// As x = n pi / 2 + r with |r| <= pi / 4, and Taylor series in r.
ALWAYS_INLINE CosineAndSine cosine_and_sine(double x) {
  constexpr double ROUNDER = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  double shifted = x * (2 * std::numbers::inv_pi) + ROUNDER, n = shifted - ROUNDER;
  double r = x - n * 0x1.921fbp0 - n * 0x1.5110bp-22 - n * 0x1.18469898cc517p-44;
  double cosine = 1, sine = 1;
#pragma GCC unroll 8
  for (int k = 16; k > 0; k -= 2) {
    cosine = 1 - cosine * (r * r * (1. / (k * (k - 1))));
    sine = 1 - sine * (r * r * (1. / (k * (k + 1))));
  }
  sine *= r;
  uint64_t quarters = std::bit_cast<uint64_t>(shifted);
  CosineAndSine turned = quarters & 1 ? CosineAndSine{-sine, cosine} : CosineAndSine{cosine, sine};
  return quarters & 2 ? CosineAndSine{-turned.cosine, -turned.sine} : turned;
}

}  // namespace ISA
