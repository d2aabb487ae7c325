// The math library that NVRTC declares by itself. Including <cmath> would double a kernel's compile time.
#pragma once

// Declares libm's name and namef, and overloads name for float.
#define FROM_LIBM(name, doubles, floats, values)           \
  extern "C" double name doubles noexcept;                 \
  extern "C" float name##f floats noexcept;                \
  inline float name floats { return name##f values; }
#define UNARY(name) FROM_LIBM(name, (double x), (float x), (x))
#define BINARY(name) FROM_LIBM(name, (double x, double y), (float x, float y), (x, y))
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(cbrt) UNARY(ceil) UNARY(cos)
UNARY(cosh) UNARY(erf) UNARY(erfc) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(fabs) UNARY(floor) UNARY(lgamma)
UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(logb) UNARY(nearbyint) UNARY(rint) UNARY(round) UNARY(sin)
UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(tgamma) UNARY(trunc) UNARY(j0) UNARY(j1) UNARY(y0) UNARY(y1)
BINARY(atan2) BINARY(copysign) BINARY(fdim) BINARY(fmax) BINARY(fmin) BINARY(fmod) BINARY(hypot)
BINARY(nextafter) BINARY(pow) BINARY(remainder)
FROM_LIBM(fma, (double x, double y, double z), (float x, float y, float z), (x, y, z))
FROM_LIBM(frexp, (double x, int* e), (float x, int* e), (x, e))
FROM_LIBM(ldexp, (double x, int e), (float x, int e), (x, e))
FROM_LIBM(scalbn, (double x, int e), (float x, int e), (x, e))
FROM_LIBM(modf, (double x, double* whole), (float x, float* whole), (x, whole))
#undef FROM_LIBM
#undef UNARY
#undef BINARY

#define FOR_REAL(T)                                                    \
  inline bool isnan(T x) { return __builtin_isnan(x); }                \
  inline bool isinf(T x) { return __builtin_isinf(x); }                \
  inline bool isfinite(T x) { return __builtin_isfinite(x); }          \
  inline bool signbit(T x) { return __builtin_signbit(x); }            \
  inline T abs(T x) { return fabs(x); }                                \
  inline T min(T a, T b) { return fmin(a, b); }                        \
  inline T max(T a, T b) { return fmax(a, b); }
FOR_REAL(float) FOR_REAL(double)
#undef FOR_REAL

#define FOR_INTEGER(T)                                                          \
  inline T abs(T x) { return x < 0 ? -x : x; }                                  \
  inline T min(T a, T b) { return a < b ? a : b; }                              \
  inline T max(T a, T b) { return a > b ? a : b; }                              \
  inline unsigned T min(unsigned T a, unsigned T b) { return a < b ? a : b; }   \
  inline unsigned T max(unsigned T a, unsigned T b) { return a > b ? a : b; }
FOR_INTEGER(int) FOR_INTEGER(long long)
#undef FOR_INTEGER

// What libm lacks.

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline double rcbrt(double x) { return 1 / cbrt(x); }
inline double exp10(double x) { return pow(10.0, x); }
inline double normcdf(double x) { return erfc(-x * 0.7071067811865476) / 2; }

// The reductions are exact, so that the zeros are.
inline double sinpi(double x) {
  const double r = remainder(x, 2.0), size = fabs(r);
  return copysign(sin(3.141592653589793 * fmin(size, 1 - size)), size == 1 ? x : r);
}
inline double cospi(double x) { return sinpi(0.5 - fabs(remainder(x, 2.0))); }

inline double erfinv(double y);
inline double erfcinv(double y) {
  if (!(y > 0 && y < 2)) return y == 0 ? __builtin_inf() : y == 2 ? -__builtin_inf() : __builtin_nan("");
  if (y > 1.5) return -erfcinv(2 - y);
  if (y > 0.5) return erfinv(1 - y);
  // Newton's method on log(erfc(x)), which is concave, from above the root.
  long double x = sqrt(-log(y));
  for (int i = 0; i < 8; i++) {
    const long double tail = __builtin_erfcl(x);
    x += __builtin_logl(tail / y) * tail * __builtin_expl(x * x) * 0.886226925452758L;
  }
  return double(x);
}
inline double erfinv(double y) {
  if (!(fabs(y) < 0.5)) return copysign(erfcinv(1 - fabs(y)), y);
  double x = y;
  for (int i = 0; i < 5; i++) x -= (erf(x) - y) * exp(x * x) * 0.886226925452758;
  return copysign(x, y);
}
inline double normcdfinv(double p) { return -1.4142135623730951 * erfcinv(2 * p); }

inline double erfcx(double x) {
  if (x < 25) return double(__builtin_expl((long double)x * x) * __builtin_erfcl(x));
  double fraction = x;  // Laplace's continued fraction
  for (int k = 12; k; k--) fraction = x + 0.5 * k / fraction;
  return 0.5641895835477563 / fraction;
}

#define THROUGH_DOUBLE(name)                                           \
  inline float name##f(float x) { return float(name(double(x))); }     \
  inline float name(float x) { return name##f(x); }
THROUGH_DOUBLE(rsqrt) THROUGH_DOUBLE(rcbrt) THROUGH_DOUBLE(exp10) THROUGH_DOUBLE(normcdf) THROUGH_DOUBLE(sinpi)
THROUGH_DOUBLE(cospi) THROUGH_DOUBLE(erfinv) THROUGH_DOUBLE(erfcinv) THROUGH_DOUBLE(normcdfinv) THROUGH_DOUBLE(erfcx)
#undef THROUGH_DOUBLE

template <class T> void sincos(T x, T* s, T* c) { *s = sin(x), *c = cos(x); }
template <class T> void sincospi(T x, T* s, T* c) { *s = sinpi(x), *c = cospi(x); }
inline void sincosf(float x, float* s, float* c) { sincos(x, s, c); }
inline void sincospif(float x, float* s, float* c) { sincospi(x, s, c); }
