// The bits of one type as another, and packed fp4. Narrow floats come and go as floats.
#pragma once
#include "vector.cuh"

template <class T, class Integer> DEV Wide<T> with_bits(Integer bits) { return bit_cast<Vector<T, 1>>(bits)[0]; }
template <class Integer, class T> DEV Integer bits_of(Wide<T> x) { return with_bits<Integer>(pack_one<T>(x)); }

template <class To, class From, int N> DEV To join_bits(const From (&pieces)[N]) {
  return with_bits<To>(pack<From>(pieces));
}

// Shifts and choices keep this in registers where `which` is no constant.
template <class To, class From> DEV To piece_of(From x, int which) {
  constexpr int SIZE = sizeof(To);
  if constexpr (sizeof(From) == 16) return piece_of<To>(which * SIZE < 8 ? x.re : x.im, which % (8 / SIZE));
  else if constexpr (SIZE == 8) return with_bits<To>(x);
  else if constexpr (sizeof(From) == 8) return with_bits<To>(Bits<SIZE>(bit_cast<u64>(x) >> 8 * SIZE * which));
  else return with_bits<To>(Bits<SIZE>(bit_cast<Bits<sizeof(From)>>(x) >> 8 * SIZE * which));
}

// The nearest code in the low four bits, with ties to even. NaN becomes 6.
DEV u32 fp4_code(float x) {
  // Codes rise by 2 a unit up to 2, by 1 up to 4 and then by a half. Adding 2^23 rounds each line.
  constexpr float WHOLE = 0x1p23f;
  x = fminf(x, 6.0f);
  const float size = fabsf(x), small = fminf(fmaf(size, 2.0f, WHOLE), size + (WHOLE + 2));
  const float code = fminf(small, fminf(fmaf(size, 0.5f, WHOLE + 4), WHOLE + 7));
  return bit_cast<u32>(code) | (bit_cast<u32>(x) >> 28 & 8);
}

DEV u8 pack_fp4(float lo, float hi) {
#ifdef HAS_FP4
  return cvt_e2m1_pair(lo, hi);
#else
  return u8(fp4_code(lo) + fp4_code(hi) * 16);
#endif
}

DEV float unpack_fp4(u8 pair, int which) {
#ifdef HAS_FP4
  return Format<half>::widen(cvt_halves_from_e2m1(pair), which);
#else
  // As a float with the smallest exponents, the code has its value but for a power of two.
  return bit_cast<float>(u32(int(u32(pair) << (28 - 4 * which)) >> 6) & 0x81c00000) * 0x1p126f;
#endif
}
