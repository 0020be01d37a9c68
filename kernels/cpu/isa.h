// All that differs between instruction sets: vector width, register budget and four operations. None changes a bit.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))

namespace ISA {

#if defined(ISA_AVX512_BF16) || defined(ISA_NEON_BF16)
#define HAS_BF16_DOT
#endif

#if defined(ISA_AVX512) || defined(ISA_AVX512_BF16)
constexpr int LANES = 16, TILE_ROWS = 6, TILE_SUMS = 24;
#elif defined(ISA_AVX2)
constexpr int LANES = 8, TILE_ROWS = 6, TILE_SUMS = 12;
#elif defined(ISA_NEON) || defined(ISA_NEON_BF16)
constexpr int LANES = 4, TILE_ROWS = 6, TILE_SUMS = 24;
#else
constexpr int LANES = 4, TILE_ROWS = 4, TILE_SUMS = 8;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));  // also the type of a comparison

// lane_bits(mask): bit i says whether lane i is set.
// multiply_add(a, b, sum): rounds once.
// add_exact_product(a, b, sum): the same, where a * b needs no rounding.
// dot_pairs(pair, pairs, sum): each word holds two bfloat16 values. Adds the high halves' product, then the low ones'.

#if defined(ISA_AVX512) || defined(ISA_AVX512_BF16) || defined(ISA_AVX2)

#ifdef ISA_AVX2
ALWAYS_INLINE unsigned lane_bits(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
#else
ALWAYS_INLINE unsigned lane_bits(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
#endif

// Assembly, because with the intrinsic GCC moves a tile's sums between registers and then spills them.
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

#ifdef HAS_BF16_DOT
ALWAYS_INLINE Floats dot_pairs(uint32_t pair, Words pairs, Floats sum) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(Words{} + pair), "v"(pairs));
  return sum;
}
#endif

#elif defined(ISA_NEON) || defined(ISA_NEON_BF16)

ALWAYS_INLINE unsigned lane_bits(Ints mask) { return vaddvq_u32((Words)mask & Words{1, 2, 4, 8}); }
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return vfmaq_f32(sum, a, b); }

#ifdef HAS_BF16_DOT
// Not BFDOT or BFMMLA, which add the two products to each other first.
ALWAYS_INLINE Floats dot_pairs(uint32_t pair, Words pairs, Floats sum) {
  uint32x2_t first_lane{pair, 0};
#ifdef __clang__
  bfloat16x8_t all = vreinterpretq_bf16_u32(pairs);
  bfloat16x4_t one = vreinterpret_bf16_u32(first_lane);
  return vbfmlalbq_lane_f32(vbfmlaltq_lane_f32(sum, all, one, 1), all, one, 0);
#else  // with those intrinsics, GCC 12 puts the pair in registers that the instructions cannot name
  asm("bfmlalt %0.4s, %1.8h, %2.h[1]" : "+w"(sum) : "w"(pairs), "x"(first_lane));
  asm("bfmlalb %0.4s, %1.8h, %2.h[0]" : "+w"(sum) : "w"(pairs), "x"(first_lane));
  return sum;
#endif
}
#endif

#else

ALWAYS_INLINE unsigned lane_bits(Ints mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }

#ifdef __FP_FAST_FMAF

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  for (int i = 0; i < LANES; i++) sum[i] = __builtin_fmaf(a[i], b[i], sum[i]);
  return sum;
}

#else

// For a CPU with no fused multiply-add. In double the product is exact, but the sum is rounded before it is rounded
// to float. That goes wrong only if it lands half-way between two floats, so an inexact sum is moved to an odd double.
using Doubles = double __attribute__((vector_size(8 * LANES)));
using Longs = int64_t __attribute__((vector_size(8 * LANES)));

__attribute__((noinline)) inline Floats multiply_add_by_odd(Floats a, Floats b, Floats c) {
  Doubles product = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles);
  Doubles addend = __builtin_convertvector(c, Doubles), sum = product + addend, added = sum - product;
  Doubles error = (product - (sum - added)) + (addend - added);
  Longs inexact = error * error > 0, overshot = error * sum < 0;  // neither holds for a NaN
  return __builtin_convertvector((Doubles)(((Longs)sum + overshot) | -inexact), Floats);
}

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  Doubles sum =
      __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles) + __builtin_convertvector(c, Doubles);
  Ints maybe_half_way = __builtin_convertvector((Longs)sum, Words) << 4 == 0;
  auto halves = (int64_t __attribute__((vector_size(16))))maybe_half_way;
  if (halves[0] | halves[1]) [[unlikely]]
    return multiply_add_by_odd(a, b, c);
  return __builtin_convertvector(sum, Floats);
}

#endif
#endif

// The bits of a where the mask has ones, and elsewhere those of b. GCC would make two instructions of it.
ALWAYS_INLINE Words select_bits(Words mask, Words a, Words b) {
#if defined(ISA_AVX512) || defined(ISA_AVX512_BF16)
  return (Words)_mm512_ternarylogic_epi32((__m512i)a, (__m512i)b, (__m512i)mask, 0xe4);
#else
  return b ^ ((a ^ b) & mask);
#endif
}

ALWAYS_INLINE Floats add_exact_product(Floats a, Floats b, Floats sum) {
#if defined(ISA_PORTABLE) && !defined(__FP_FAST_FMAF)
  return a * b + sum;
#else
  return multiply_add(a, b, sum);
#endif
}

}  // namespace ISA
