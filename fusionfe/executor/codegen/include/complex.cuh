// Complex numbers. Branch cuts, signed zeros and infinities follow C99; the inverse functions use Kahan's
// formulas, which keep their accuracy near the branch points.
#pragma once
#include "primitives.cuh"
#include "math.cuh"

template <class T> struct alignas(2 * sizeof(T)) Complex {
  T re, im;

  Complex() = default;
  DEV Complex(T re, T im = 0) : re(re), im(im) {}

  friend DEV bool operator==(Complex a, Complex b) { return a.re == b.re && a.im == b.im; }
  friend DEV bool operator!=(Complex a, Complex b) { return !(a == b); }
  friend DEV Complex operator-(Complex a) { return {-a.re, -a.im}; }
  friend DEV Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend DEV Complex operator-(Complex a, Complex b) { return {a.re - b.re, a.im - b.im}; }
  friend DEV Complex operator*(Complex a, Complex b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }
  friend DEV Complex operator*(Complex a, T b) { return {a.re * b, a.im * b}; }
  // Smith's method, in which nothing is squared and so nothing overflows early.
  friend DEV Complex operator/(Complex a, Complex b) {
    if (b.re == 0 && b.im == 0) return {a.re / fabs(b.re), a.im / fabs(b.im)};
    if (!(fabs(b.re) >= fabs(b.im))) a = {a.im, -a.re}, b = {b.im, -b.re};
    const T ratio = b.im / b.re, size = b.re + b.im * ratio;
    return {(a.re + a.im * ratio) / size, (a.im - a.re * ratio) / size};
  }
  DEV Complex& operator+=(Complex b) { return *this = *this + b; }
  DEV Complex& operator*=(Complex b) { return *this = *this * b; }
};

template <class To> struct FromComplex {
  template <class T> static DEV To from(Complex<T> z) { return convert<To>(z.re); }
};
template <> struct FromComplex<bool> {
  template <class T> static DEV bool from(Complex<T> z) { return z.re != 0 || z.im != 0; }
};
template <class To> struct FromComplex<Complex<To>> {
  template <class T> static DEV Complex<To> from(Complex<T> z) { return {To(z.re), To(z.im)}; }
};
template <class To, class T> DEV To convert(Complex<T> z) { return FromComplex<To>::from(z); }

template <class T> DEV Complex<T> make_complex(T re, T im) { return {re, im}; }
template <class T> DEV T real(Complex<T> z) { return z.re; }
template <class T> DEV T imag(Complex<T> z) { return z.im; }
template <class T> DEV T fabs(Complex<T> z) { return hypot(z.re, z.im); }
template <class T> DEV bool is_inf(Complex<T> z) { return is_inf(z.re) || is_inf(z.im); }
template <class T> DEV bool is_finite(Complex<T> z) { return is_finite(z.re) && is_finite(z.im); }

template <class T> DEV Complex<T> swapped(Complex<T> z) { return {z.im, z.re}; }
template <class T> DEV Complex<T> times_i(Complex<T> z) { return {-z.im, z.re}; }
// a * b, where a zero beats an infinity or a NaN.
template <class T> DEV T times_or_zero(T a, T b) { return a == 0 || b == 0 ? copysign(T(0), a) * copysign(T(1), b) : a * b; }

template <class T> DEV Complex<T> sqrt(Complex<T> z) {
  if (is_inf(z.im)) return {T(INF_F), z.im};
  if (z.re == 0 && z.im == 0) return {0, z.im};
  const T scale = fmax(fabs(z.re), fabs(z.im)) > 1 ? T(0.25) : T(4);  // Away from overflow and underflow.
  const T large = sqrt((fabs(z.re * scale) + fabs(z * scale)) / 2) / sqrt(scale), small = fabs(z.im) / large / 2;
  return z.re >= 0 ? Complex<T>(large, copysign(small, z.im)) : Complex<T>(small, copysign(large, z.im));
}
template <class T> DEV Complex<T> rsqrt(Complex<T> z) { return reciprocal(sqrt(z)); }

template <class T> DEV Complex<T> exp(Complex<T> z) {
  if (z.im == 0) return {exp(z.re), z.im};
  if (is_inf(z.re) && !is_finite(z.im)) return z.re < 0 ? Complex<T>(0, 0) : Complex<T>(z.re, T(NAN_F));
  if (z.re < 88) return Complex<T>(cos(z.im), sin(z.im)) * exp(z.re);
  const T root = exp(z.re / 2);  // The result may be finite where exp(z.re) is not.
  return Complex<T>(cos(z.im), sin(z.im)) * root * root;
}
template <class T> DEV Complex<T> exp2(Complex<T> z) { return exp(z * T(0.6931471805599453)); }
template <class T> DEV Complex<T> expm1(Complex<T> z) {
  const T half_sine = sin(z.im / 2);
  return {expm1(z.re) * cos(z.im) - 2 * half_sine * half_sine, exp(z.re) * sin(z.im)};
}

// Where exp(-z) overflows, torch's CUDA kernel gives 0. Its CPU kernel, which the emulator follows, may give NaN.
template <class T> DEV Complex<T> sigmoid(Complex<T> z) {
  const Complex<T> divisor = T(1) + exp(-z);
#ifdef __CUDA_ARCH__
  if (is_inf(divisor)) return T(0);
#endif
  return reciprocal(divisor);
}

template <class T> DEV Complex<T> log(Complex<T> z) {
  const T size = fabs(z);
  return {is_inf(size) ? log(fabs(z * T(0.5))) + T(0.6931471805599453) : log(size), atan2(z.im, z.re)};
}
template <class T> DEV Complex<T> divided(Complex<T> z, T by) { return {z.re / by, z.im / by}; }
template <class T> DEV Complex<T> log2(Complex<T> z) { return divided(log(z), T(0.6931471805599453)); }
template <class T> DEV Complex<T> log10(Complex<T> z) { return divided(log(z), T(2.302585092994046)); }
template <class T> DEV Complex<T> log1p(Complex<T> z) {
  if (!(fabs(z) < T(0.5))) return log(Complex<T>(1 + z.re, z.im));
  return {log1p(z.re * (2 + z.re) + z.im * z.im) / 2, atan2(z.im, 1 + z.re)};
}
template <class T> DEV Complex<T> pow(Complex<T> a, Complex<T> b) { return b == T(0) ? T(1) : exp(b * log(a)); }

template <class T> DEV Complex<T> sinh(Complex<T> z) {
  if (is_inf(z.re) && !is_finite(z.im)) return {T(INF_F), T(NAN_F)};
  return {times_or_zero(sinh(z.re), cos(z.im)), times_or_zero(cosh(z.re), sin(z.im))};
}
template <class T> DEV Complex<T> cosh(Complex<T> z) {
  if (is_inf(z.re) && !is_finite(z.im)) return {T(INF_F), T(NAN_F)};
  return {cosh(z.re) * cos(z.im), times_or_zero(sinh(z.re), sin(z.im))};
}
template <class T> DEV Complex<T> tanh(Complex<T> z) {
  if (fabs(z.re) > 20) return {copysign(T(1), z.re), times_or_zero(4 * sin(z.im) * cos(z.im), exp(-2 * fabs(z.re)))};
  if (z.im == 0) return {tanh(z.re), z.im};
  const T t = tan(z.im), s = sinh(z.re), b = 1 + t * t, d = 1 + b * s * s;
  return {b * sqrt(1 + s * s) * s / d, t / d};
}
template <class T> DEV Complex<T> sin(Complex<T> z) { return swapped(sinh(swapped(z))); }
template <class T> DEV Complex<T> cos(Complex<T> z) { return cosh(times_i(z)); }
template <class T> DEV Complex<T> tan(Complex<T> z) { return swapped(tanh(swapped(z))); }

// From this size on, 1 is lost beside z * z.
template <class T> DEV bool is_huge(Complex<T> z) { return fabs(z) > T(1e9); }

template <class T> DEV Complex<T> asin(Complex<T> z) {
  if (is_huge(z)) return {atan2(z.re, fabs(z.im)), copysign(log(z).re + T(0.6931471805599453), z.im)};
  const Complex<T> a = sqrt(Complex<T>(1 - z.re, -z.im)), b = sqrt(Complex<T>(1 + z.re, z.im));
  return {z.re == 0 ? z.re : atan2(z.re, a.re * b.re - a.im * b.im), asinh(a.re * b.im - a.im * b.re)};
}
template <class T> DEV Complex<T> acos(Complex<T> z) {
  if (is_huge(z)) return {atan2(fabs(z.im), z.re), -asin(z).im};
  const Complex<T> a = sqrt(Complex<T>(1 - z.re, -z.im)), b = sqrt(Complex<T>(1 + z.re, z.im));
  return {z.re == 0 ? T(1.5707963267948966) : 2 * atan2(a.re, b.re), asinh(a.im * b.re - a.re * b.im)};
}
template <class T> DEV Complex<T> atanh(Complex<T> z) {
  const T x = fabs(z.re), size = fabs(z);
  if (is_huge(z)) {
    const T angle = z.im != z.im ? z.im : copysign(T(1.5707963267948966), z.im);
    return {is_inf(size) ? copysign(T(0), z.re) : z.re / size / size, angle};
  }
  const T gap = hypot(1 - x, z.im), re = gap < T(1e-9) ? log(2 / gap) / 2 : log1p(4 * x / gap / gap) / 4;
  return {x == 0 ? z.re : copysign(re, z.re), atan2(2 * z.im, (1 - x) * (1 + x) - z.im * z.im) / 2};
}
template <class T> DEV Complex<T> asinh(Complex<T> z) { return swapped(asin(swapped(z))); }
template <class T> DEV Complex<T> atan(Complex<T> z) { return swapped(atanh(swapped(z))); }
template <class T> DEV Complex<T> acosh(Complex<T> z) {
  const Complex<T> w = acos(z);
  return {fabs(w.im), copysign(w.re, z.im)};
}
