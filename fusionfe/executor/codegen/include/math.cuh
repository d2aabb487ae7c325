// Casts, and the functions that the expressions of records/elementwise.py call.
#pragma once
#include "primitives.cuh"

// A float beyond the range of an integer saturates on the device. On the host it is undefined unless we say so.
template <class Int> DEV Int saturate(double x) {
  constexpr Int HIGHEST = Int(~0ull >> (64 - 8 * sizeof(Int) + (Int(-1) < 0))), LOWEST = Int(~HIGHEST);
  return x != x ? 0 : x >= double(HIGHEST) ? HIGHEST : x <= double(LOWEST) ? LOWEST : Int(x);
}
template <class To> struct Cast { template <class From> static DEV To from(From x) { return To(x); } };
template <class To, class Through = To> struct IntegerCast {
  template <class From> static DEV To from(From x) {
#ifndef __CUDA_ARCH__
    if constexpr (From(0.5) * 2 == 1) return To(saturate<Through>(x));
#endif
    return To(Through(x));
  }
};
template <> struct Cast<i8> : IntegerCast<i8, int> {};
template <> struct Cast<u8> : IntegerCast<u8, int> {};
template <> struct Cast<i16> : IntegerCast<i16, int> {};
template <> struct Cast<int> : IntegerCast<int> {};
template <> struct Cast<i64> : IntegerCast<i64> {};
template <> struct Cast<u64> : IntegerCast<u64> {};
template <> struct Cast<float> {
  // A short integer is put into the mantissa of 2^23, since the instruction that converts it is four times slower.
  template <class From> static DEV float from(From x) {
    if constexpr (IS_SAME<From, u8>) return bit_cast<float>(0x4b000000u | x) - 0x1p23f;
    else if constexpr (IS_SAME<From, i8>) return bit_cast<float>(0x4b000080u ^ u8(x)) - (0x1p23f + 128);
    else return float(x);
  }
};
template <class To, class From> DEV To convert(From x) { return Cast<To>::from(x); }

template <class T> DEV T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEV T minimum(T a, T b) { return a < b || a != a ? a : b; }
template <> DEV float maximum<float>(float a, float b) { return max_nan(a, b); }
template <> DEV float minimum<float>(float a, float b) { return min_nan(a, b); }

// Floats. complex.cuh adds overloads.

template <class T> DEV T real(T x) { return x; }
template <class T> DEV T imag(T) { return 0; }
template <class T> DEV bool is_inf(T x) { return fabs(x) == T(INF_F); }
template <class T> DEV bool is_finite(T x) { return fabs(x) < T(INF_F); }
template <class T> DEV bool sign_bit(T x) { return copysign(T(1), x) < 0; }
template <class T> DEV T reciprocal(T x) { return T(1) / x; }
template <class T> DEV T sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }
// The steps of a division without its branch. A quarter of the divisor has a normal reciprocal, or is infinite.
template <> DEV float sigmoid(float x) {
  const float quarter = fmaf(exp(-x), 0.25f, 0.25f), r = rcp_approx(quarter);
  return fmaf(r, limit_magnitude(fmaf(-quarter, r, 1.0f), 1.0f), r) * 0.25f;
}
template <class T> DEV T silu(T x) { return x / (T(1) + exp(-x)); }

// Exact at both ends.
template <class T> DEV T interpolate(T start, T end, T weight) {
  return fabs(weight) < 0.5f ? start + weight * (end - start) : end - (end - start) * (T(1) - weight);
}
template <class T> DEV T floor_mod(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
// Python's a // b. floor(a / b) is one too many where the quotient rounds up to a whole number.
template <class T> DEV T floor_div(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b), quotient = (a - rest) / b - T(rest != 0 && (rest < 0) != (b < 0));
  if (quotient == 0) return copysign(T(0), a / b);
  return floor(quotient) + T(quotient - floor(quotient) > T(0.5));
}

// Integers. Division by zero gives zero, the least value over -1 wraps, and no shift is undefined.

template <class T> DEV bool is_negative(T x) { return !(x > T(0)) && x != T(0); }
template <class T> DEV bool could_trap(T b) { return b == T(0) || (is_negative(b) && b == T(-1)); }
template <class T> DEV T int_div(T a, T b) { return could_trap(b) ? T(u64(a) * u64(b)) : T(a / b); }
template <class T> DEV T int_mod(T a, T b) { return could_trap(b) ? T(0) : T(a % b); }
template <class T> DEV bool rounded_up(T a, T b) { return int_mod(a, b) && is_negative(a) != is_negative(b); }
template <class T> DEV T int_floor_div(T a, T b) { return T(int_div(a, b) - rounded_up(a, b)); }
template <class T> DEV T int_floor_mod(T a, T b) { return T(int_mod(a, b) + (rounded_up(a, b) ? b : T(0))); }

template <class T> DEV T int_pow(T base, T exponent) {
  if (is_negative(exponent)) return base != T(1) && base != T(-1) ? T(0) : exponent & 1 ? base : T(1);
  u64 result = 1, square = u64(base);
  for (u64 rest = u64(exponent); rest; rest /= 2, square *= square)
    if (rest & 1) result *= square;
  return T(result);
}
template <class T> DEV T int_gcd(T a, T b) {
  while (b) {
    const T rest = int_mod(a, b);
    a = b, b = rest;
  }
  return is_negative(a) ? T(0 - u64(a)) : a;
}

template <class T> DEV bool shifts_all_out(T by) { return u64(by) >= 8 * sizeof(T); }
template <class T> DEV T shift_left(T x, T by) { return shifts_all_out(by) ? T(0) : T(u64(x) << by); }
template <class T> DEV T shift_right(T x, T by) { return shifts_all_out(by) ? T(-int(is_negative(x))) : T(x >> by); }
template <class T> DEV T shift_in_zeros(T x, T by) {
  return shifts_all_out(by) ? T(0) : T((u64(x) & ~0ull >> (64 - 8 * sizeof(T))) >> by);
}
