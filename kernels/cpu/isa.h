// All that differs between instruction sets: vector width, register budget and three operations.
#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define ALWAYS_INLINE inline __attribute__((always_inline))

namespace ISA {

#if defined(ISA_AVX512_BF16) || defined(ISA_AVX512_EMULATED)
#define HAS_BF16_DOT
constexpr int LANES = 16, TILE_ROWS = 6, TILE_SUMS = 24;
#elif defined(ISA_AVX2)
constexpr int LANES = 8, TILE_ROWS = 6, TILE_SUMS = 12;
#else
constexpr int LANES = 4, TILE_ROWS = 4, TILE_SUMS = 8;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));  // also the type of a comparison

#if defined(ISA_AVX512_BF16)

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }
ALWAYS_INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
// Each word holds two bfloat16 values. Adds both products to the lane's sum.
ALWAYS_INLINE Floats dot_pairs(Words a, Words b, Floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

#elif defined(ISA_AVX512_EMULATED)

// The three operations above on AVX2, so that the rest of the AVX-512 build can be tested on any recent x86 CPU.
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  Floats out;
  for (int i = 0; i < LANES; i++) out[i] = __builtin_fmaf(a[i], b[i], sum[i]);
  return out;
}
ALWAYS_INLINE bool any(Ints mask) {
  int merged = 0;
  for (int i = 0; i < LANES; i++) merged |= mask[i];
  return merged;
}
ALWAYS_INLINE Floats dot_pairs(Words a, Words b, Floats sum) {
  sum = multiply_add((Floats)(a & 0xffff0000u), (Floats)(b & 0xffff0000u), sum);
  return multiply_add((Floats)(a << 16), (Floats)(b << 16), sum);
}

#elif defined(ISA_AVX2)

// Assembly, because with the intrinsic GCC moves a tile's sums between registers and then spills them.
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
}
ALWAYS_INLINE bool any(Ints mask) { return _mm256_movemask_ps((__m256)mask); }

#else

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
ALWAYS_INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }

#endif

}  // namespace ISA
