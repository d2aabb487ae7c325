// Reduction states. Each starts as its identity, takes elements by add(), and other states by merge().
#pragma once
#include "approximate.cuh"
#include "order.cuh"

template <class T> DEV T highest() {
  if constexpr (T(0.5) != T(0) && T(2) != T(1)) return INF_F;
  else if constexpr (T(-1) > T(0)) return T(-1);
  else return T((1ull << (8 * sizeof(T) - 1)) - 1);
}
template <class T> DEV T lowest() {
  if constexpr (T(-1) > T(0)) return T(0);
  else if constexpr (T(0.5) != T(0)) return -INF_F;
  else return T(-highest<T>() - 1);
}

// NaN wins in both.
template <class T> DEV T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> DEV T smaller(T a, T b) { return a < b || a != a ? a : b; }
DEV float larger(float a, float b) { return max_nan(a, b); }
DEV float smaller(float a, float b) { return min_nan(a, b); }

struct Plus {
  template <class T> static DEV T identity() { return T{}; }
  template <class T> static DEV T apply(T a, T b) { return a + b; }
};
struct Times {
  template <class T> static DEV T identity() { return T{1}; }
  template <class T> static DEV T apply(T a, T b) { return a * b; }
};
struct Larger {
  template <class T> static DEV T identity() { return lowest<T>(); }
  template <class T> static DEV T apply(T a, T b) { return larger(a, b); }
  template <class T> static DEV bool beats(T a, T b) { return a > b; }
};
struct Smaller {
  template <class T> static DEV T identity() { return highest<T>(); }
  template <class T> static DEV T apply(T a, T b) { return smaller(a, b); }
  template <class T> static DEV bool beats(T a, T b) { return a < b; }
};

// Pairwise, for shorter dependency chains and smaller errors.
template <class Op, int N, class T> DEV T fold(const T* x) {
  if constexpr (N == 1) return x[0];
  else return Op::apply(fold<Op, N / 2>(x), fold<Op, N - N / 2>(x + N / 2));
}

template <class Operation, class T> struct Folded {
  using Op = Operation;
  T value = Op::template identity<T>();
  template <int N> DEV void add(const T (&x)[N]) {
    if constexpr (FIXED_ORDER) {
      UNROLL for (int k = 0; k < N; k++) value = Op::apply(value, x[k]);
    } else {
      value = Op::apply(value, fold<Op, N>(x));
    }
  }
  DEV void merge(const Folded& other) { value = Op::apply(value, other.value); }
};
template <class T> using Sum = Folded<Plus, T>;
template <class T> using Product = Folded<Times, T>;
template <class T> using Max = Folded<Larger, T>;
template <class T> using Min = Folded<Smaller, T>;

// The first extreme element, or the first NaN.
template <class Op, class T> struct Extreme {
  T value = Op::template identity<T>();
  i64 index = highest<i64>();
  template <int N> DEV void add(const T (&x)[N], const i64 (&at)[N]) {
    // Indices nearly always rise within a vector, and then its own extreme is found without comparing them.
    bool rising = true;
    UNROLL for (int k = 1; k < N; k++) rising &= at[k - 1] < at[k];
    if (rising) {
      const T best = fold<Op, N>(x);
      i64 first = at[N - 1];
      UNROLL for (int k = N - 2; k >= 0; k--) first = x[k] == best || x[k] != x[k] ? at[k] : first;
      merge({best, first});
    } else {
      UNROLL for (int k = 0; k < N; k++) merge({x[k], at[k]});
    }
  }
  DEV void merge(const Extreme& other) {
    const bool nan = other.value != other.value, tie = other.value == value || (nan && value != value);
    if (tie ? other.index < index : nan || Op::beats(other.value, value)) *this = other;
  }
};
template <class T> using ArgMax = Extreme<Larger, T>;
template <class T> using ArgMin = Extreme<Smaller, T>;

// An error in the last place of a weight moves a result by less than its own rounding does.
DEV float weight(float count) { return rcp_approx(count); }
DEV double weight(double count) { return 1 / count; }

// The mean, and the sum of squared deviations from it. Elements are taken relative to the running mean,
// so accuracy does not depend on how far that lies from zero.
template <class T> struct Welford {
  T count = 0, mean = 0, squares = 0;
  template <int N> DEV void add(const T (&x)[N]) {
    if constexpr (N == 1 || FIXED_ORDER) {
      UNROLL for (int k = 0; k < N; k++) {
        const T deviation = x[k] - mean;
        count += 1;
        mean += deviation * weight(count);
        squares += deviation * (x[k] - mean);
      }
    } else {
      if (count == 0) mean = x[0];
      T sum = 0, sum_of_squares = 0;
      UNROLL for (int k = 0; k < N; k++) {
        const T deviation = x[k] - mean;
        sum += deviation;
        sum_of_squares += deviation * deviation;
      }
      count += N;
      const T step = sum * weight(count);
      mean += step;
      // An overflow stays infinite instead of cancelling to NaN. An infinite element gives NaN.
      squares += sum_of_squares - sum * (sum_of_squares < INF_F ? step : 0);
    }
  }
  DEV void merge(const Welford& other) {
    const T gap = other.mean - mean, share = count == 0 ? 1 : other.count * weight(count + other.count);
    mean += gap * share;
    squares += other.squares + gap * (share * count) * gap;
    count += other.count;
  }
};

// Terms with a large argument, where the approximation is worst, hardly count in the sum.
DEV float exp_term(float x) { return exp_approx(x); }
DEV double exp_term(double x) { return exp(x); }

// max(x) and sum(exp(x - max(x))) in one pass.
template <class T> struct MaxAndSumExp {
  T maximum = -INF_F, scaled = 0;
  // While all elements are -inf, any finite reference gives zeros where the maximum would give NaN.
  static DEV T reference(T maximum) { return maximum == -INF_F ? 0 : maximum; }
  template <int N> DEV void add(const T (&x)[N]) {
    const T before = maximum;
    maximum = larger(maximum, fold<Larger, N>(x));
    T terms[N];
    UNROLL for (int k = 0; k < N; k++) terms[k] = exp_term(x[k] - reference(maximum));
    scaled = scaled * exp_term(before - reference(maximum)) + fold<Plus, N>(terms);
  }
  DEV void merge(const MaxAndSumExp& other) {
    const T both = larger(maximum, other.maximum);
    scaled = scaled * exp_term(maximum - reference(both)) + other.scaled * exp_term(other.maximum - reference(both));
    maximum = both;
  }
  DEV T total() const { return maximum == -INF_F ? NAN_F : scaled; }
};
