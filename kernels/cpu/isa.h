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
#endif

#if defined(ISA_AVX512) || defined(HAS_BF16_DOT)
constexpr int LANES = 16, TILE_ROWS = 6, TILE_SUMS = 24;
#elif defined(ISA_AVX2)
constexpr int LANES = 8, TILE_ROWS = 6, TILE_SUMS = 12;
#else
constexpr int LANES = 4, TILE_ROWS = 4, TILE_SUMS = 8;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));  // also the type of a comparison

#if defined(ISA_AVX512) || defined(ISA_AVX512_BF16) || defined(ISA_AVX2)
// Assembly, because with the intrinsic GCC moves a tile's sums between registers and then spills them.
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#endif

#if defined(ISA_AVX512) || defined(ISA_AVX512_BF16)

ALWAYS_INLINE unsigned lane_bits(Ints mask) { return _mm512_movepi32_mask((__m512i)mask); }
#ifdef HAS_BF16_DOT
// `pair` and each word of `pairs` hold two bfloat16 values. Adds both products to each lane's sum.
ALWAYS_INLINE Floats dot_pairs(uint32_t pair, Words pairs, Floats sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_epi32(pair), (__m512bh)pairs);
}
#endif

#elif defined(ISA_AVX512_EMULATED)

// The three operations above on AVX2, so that the rest of the AVX-512 build can be tested on any recent x86 CPU.
union Halves {
  Floats whole;
  __m256 half[2];
};
ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
  Halves x{a}, y{b}, out{sum};
  for (int i = 0; i < 2; i++) out.half[i] = _mm256_fmadd_ps(x.half[i], y.half[i], out.half[i]);
  return out.whole;
}
ALWAYS_INLINE unsigned lane_bits(Ints mask) {
  Halves bits{(Floats)mask};
  return _mm256_movemask_ps(bits.half[0]) | _mm256_movemask_ps(bits.half[1]) << 8;
}
ALWAYS_INLINE Floats dot_pairs(uint32_t pair, Words pairs, Floats sum) {
  Halves high{(Floats)(pairs & 0xffff0000u)}, low{(Floats)(pairs << 16)}, out{sum};
  for (int i = 0; i < 2; i++) {
    out.half[i] = _mm256_fmadd_ps((__m256)_mm256_set1_epi32(pair & 0xffff0000u), high.half[i], out.half[i]);
    out.half[i] = _mm256_fmadd_ps((__m256)_mm256_set1_epi32(pair << 16), low.half[i], out.half[i]);
  }
  return out.whole;
}

#elif defined(ISA_AVX2)

ALWAYS_INLINE unsigned lane_bits(Ints mask) { return _mm256_movemask_ps((__m256)mask); }

#else

ALWAYS_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
ALWAYS_INLINE unsigned lane_bits(Ints mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }

#endif

}  // namespace ISA
