// Storage types, and vectors: runs of elements that move in one access and stay narrow until they are used.
#pragma once
#include "primitives.cuh"

struct half { u16 bits; };
struct bf16 { u16 bits; };
struct fp8_e4m3 { u8 bits; };
struct fp8_e5m2 { u8 bits; };
struct fp8_e8m0 { u8 bits; };
struct fp4_pair { u8 bits; };

// The nearest value with so many exponent and mantissa bits, ties to even, of magnitude at most the code LIMIT.
template <int EXPONENT, int MANTISSA, u32 LIMIT> DEV u32 narrow_bits(float x) {
  constexpr u32 BIAS = (1 << (EXPONENT - 1)) - 1, DROPPED = 23 - MANTISSA, SIGN = 1 << (EXPONENT + MANTISSA);
  // Adding this power of two leaves a subnormal's rounded code in the low bits.
  constexpr u32 ALIGNER = (128 - BIAS + DROPPED) << 23;
  const u32 bits = bit_cast<u32>(x), size = bits & 0x7fffffff;
  u32 code = (size - ((127 - BIAS) << 23) + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED;
  if (EXPONENT < 8 && size < (128 - BIAS) << 23)
    code = bit_cast<u32>(bit_cast<float>(size) + bit_cast<float>(ALIGNER)) - ALIGNER;
  return (size > 0x7f800000 ? SIGN - 1 : min(code, LIMIT)) | (bits >> 31) * SIGN;
}

// How a type is stored. For the narrow ones, widen(word, i) gives the i-th element of a 32-bit word, and
// narrow(lo, hi) gives two elements side by side, rounded as torch rounds them.
template <class T> struct Format {
  using Wide = T;
  enum { NARROW = false };  // NVRTC would turn a static constexpr member into a global variable.
};
struct NarrowFormat {
  using Wide = float;
  enum { NARROW = true };
};
template <class T> using Wide = typename Format<T>::Wide;

template <> struct Format<half> : NarrowFormat {
  static DEV float widen(u32 word, int i) {
    const u16 bits = u16(word >> 16 * i);
#ifdef __CUDA_ARCH__
    return cvt_from_half(bits);
#else
    const u32 moved = (bits & 0x8000u) << 16 | (bits & 0x7fffu) << 13;
    return (bits & 0x7c00) == 0x7c00 ? bit_cast<float>(moved | 0x7f800000) : bit_cast<float>(moved) * 0x1p112f;
#endif
  }
  static DEV u32 narrow(float lo, float hi) {
#if __CUDA_ARCH__ >= 800
    return cvt_half_pair(lo, hi);
#else
    return narrow_bits<5, 10, 0x7c00>(lo) | narrow_bits<5, 10, 0x7c00>(hi) << 16;
#endif
  }
};

template <> struct Format<bf16> : NarrowFormat {
  static DEV float widen(u32 word, int i) { return bit_cast<float>(i ? word & 0xffff0000 : word << 16); }
  static DEV u32 narrow(float lo, float hi) {
#if __CUDA_ARCH__ >= 800
    return cvt_bf16_pair(lo, hi);
#else
    return narrow_bits<8, 7, 0x7f80>(lo) | narrow_bits<8, 7, 0x7f80>(hi) << 16;
#endif
  }
};

template <> struct Format<fp8_e4m3> : NarrowFormat {
  static DEV float widen(u32 word, int i) {
#if __CUDA_ARCH__ >= 890
    // The instruction drops the sign of a NaN.
    const float value = Format<half>::widen(cvt_halves_from_e4m3(u16(word >> i / 2 * 16)), i % 2);
    return bit_cast<float>(bit_cast<u32>(value) | (word << (24 - 8 * i) & 0x80000000));
#else
    const u32 bits = word >> 8 * i;
    if ((bits & 0x7f) == 0x7f) return bit_cast<float>(bits << 24 | 0x7fc00000);
    return Format<half>::widen((bits & 0x80) << 8 | (bits & 0x7f) << 7, 0) * 256;
#endif
  }
  static DEV u32 narrow(float lo, float hi) {
#ifdef E4M3_OVERFLOWS_TO_NAN  // Older versions of torch; the newer ones saturate.
    lo = fabsf(lo) > 464 ? NAN_F : lo;
    hi = fabsf(hi) > 464 ? NAN_F : hi;
#endif
    return saturate(lo, hi);
  }
  static DEV u32 saturate(float lo, float hi) {
#if __CUDA_ARCH__ >= 890
    return cvt_e4m3_pair(lo, hi);
#else
    return narrow_bits<4, 3, 0x7e>(lo) | narrow_bits<4, 3, 0x7e>(hi) << 8;
#endif
  }
};

template <> struct Format<fp8_e5m2> : NarrowFormat {
  static DEV float widen(u32 word, int i) { return Format<half>::widen((word >> 8 * i & 0xff) << 8, 0); }
  static DEV u32 narrow(float lo, float hi) {
    // Infinity is the code after the largest finite one.
    return saturate(lo, hi) + (fabsf(lo) >= 61440 ? 1 : 0) + (fabsf(hi) >= 61440 ? 0x100 : 0);
  }
  static DEV u32 saturate(float lo, float hi) {
#if __CUDA_ARCH__ >= 890
    return cvt_e5m2_pair(lo, hi);
#else
    return narrow_bits<5, 2, 0x7b>(lo) | narrow_bits<5, 2, 0x7b>(hi) << 8;
#endif
  }
};

template <> struct Format<fp8_e8m0> : NarrowFormat {
  static DEV float widen(u32 word, int i) {
    const u32 bits = word >> 8 * i & 0xff;
    return bit_cast<float>(bits << 23 | (bits == 0 || bits == 0xff ? 0x400000 : 0));  // 2^-127 and NaN
  }
  static DEV u32 exponent(float x) {
    const u32 size = bit_cast<u32>(x) & 0x7fffffff;
    return size == 0x400000 ? 0 : min((size + 0x400000) >> 23, 0xffu);
  }
  static DEV u32 narrow(float lo, float hi) { return exponent(lo) | exponent(hi) << 8; }
};

// A pair is only moved, for which its byte stands for it. bits.cuh has the conversions of its values.
template <> struct Format<fp4_pair> : NarrowFormat {
  static DEV float widen(u32 word, int i) { return float(word >> 8 * i & 0xff); }
  static DEV u32 narrow(float lo, float hi) { return u32(lo) | u32(hi) << 8; }
};

// An 8-bit float, for values that are first limited to its finite range.
template <class T> struct Saturated { u8 bits; };
template <class T> struct Format<Saturated<T>> : Format<T> {
  static DEV u32 narrow(float lo, float hi) { return Format<T>::saturate(lo, hi); }
};

template <class T> DEV Wide<T> round_to(Wide<T> x) {
  if constexpr (Format<T>::NARROW) return Format<T>::widen(Format<T>::narrow(0, x), 1);
  else return x;
}
template <> DEV float round_to<bf16>(float x) { return bit_cast<float>(Format<bf16>::narrow(0, x)); }

template <class T> DEV T from_bits(Bits<sizeof(T)> bits) { return bit_cast<T>(bits); }
template <> DEV bool from_bits<bool>(u8 bits) { return bits != 0; }

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  enum : int { BYTES = N * sizeof(T), WORDS = (BYTES + 3) / 4, PIECE = BYTES < 16 ? BYTES : 16 };  // PIECE: an access
  static_assert((BYTES & (BYTES - 1)) == 0, "a vector's size is a power of two");

  Bits<(BYTES < 4 ? BYTES : 4)> w[WORDS];

  // The vector stays in registers only if i is a constant once loops are unrolled.
  DEV Wide<T> operator[](int i) const {
    constexpr int SIZE = sizeof(T);
    if constexpr (Format<T>::NARROW) return Format<T>::widen(w[i * SIZE / 4], i % (4 / SIZE));
    else if constexpr (SIZE <= 4) return from_bits<T>(Bits<SIZE>(u32(w[i * SIZE / 4]) >> i * SIZE % 4 * 8));
    else return bit_cast<T>(bits<SIZE>(i));
  }

  // The i-th run of SIZE bytes, where that is a whole number of words or the whole vector.
  template <int SIZE> DEV Bits<SIZE> bits(int i) const {
    Bits<SIZE> run;
    if constexpr (SIZE <= 4) run = w[i];
    else { UNROLL for (int k = 0; k < SIZE / 4; k++) run.w[k] = w[i * (SIZE / 4) + k]; }
    return run;
  }
  template <int SIZE> DEV void set_bits(int i, Bits<SIZE> run) {
    if constexpr (SIZE <= 4) w[i] = run;
    else { UNROLL for (int k = 0; k < SIZE / 4; k++) w[i * (SIZE / 4) + k] = run.w[k]; }
  }
};

template <class T, int N> DEV Vector<T, N> pack(const Wide<T> (&values)[N]) {
  constexpr int SIZE = sizeof(T);
  Vector<T, N> p = {};
  if constexpr (Format<T>::NARROW) {
    UNROLL for (int i = 0; i < N; i += 2)
      p.w[i * SIZE / 4] |= Format<T>::narrow(values[i], values[(i + 1) % N]) << i * SIZE % 4 * 8;
  } else if constexpr (SIZE < 4) {
    UNROLL for (int i = 0; i < N; i++) p.w[i * SIZE / 4] |= u32(bit_cast<Bits<SIZE>>(values[i])) << i * SIZE % 4 * 8;
  } else {
    UNROLL for (int i = 0; i < N; i++) p.template set_bits<SIZE>(i, bit_cast<Bits<SIZE>>(values[i]));
  }
  return p;
}

template <class T> DEV Vector<T, 1> pack_one(Wide<T> value) {
  const Wide<T> values[1] = {value};
  return pack<T>(values);
}

template <class To, class From, int N> DEV Vector<To, N> retyped(Vector<From, N> p) { return bit_cast<Vector<To, N>>(p); }

// A vector in shared memory, which must be aligned as in global memory.
template <int N, class T> DEV Vector<T, N>& shared_vector(T* at) { return *reinterpret_cast<Vector<T, N>*>(at); }

// Makes the compiler forget what it has widened, so that only the vector itself waits in registers.
template <class T, int N> DEV void keep_packed(Vector<T, N>& p) {
  if constexpr (sizeof(T) < 4 && sizeof(p) >= 4) { UNROLL for (int k = 0; k < int(sizeof(p)) / 4; k++) opaque(p.w[k]); }
}

// Vectors in global memory, aligned to their size or to 16 bytes.

template <int N, Hint HINT = CACHED, class T> DEV Vector<T, N> load_vector(const T* from) {
  using P = Vector<T, N>;
  P p;
  UNROLL for (int i = 0; i < P::BYTES / P::PIECE; i++)
    p.template set_bits<P::PIECE>(i, load_bits<P::PIECE, HINT>((const char*)from + i * P::PIECE));
  return p;
}

template <int N, class F> DEV bool any_lane(F holds) {
  bool any = false;
  UNROLL for (int k = 0; k < N; k++) any |= holds(k);
  return any;
}

// Reads only the lanes that are wanted, which in most vectors are all or none.
template <int N, class T, class F> DEV Vector<T, N> load_lanes(const T* from, F is_wanted) {
  if (!any_lane<N>([&](int k) { return !is_wanted(k); })) return load_vector<N>(from);
  if (!any_lane<N>(is_wanted)) return {};
  struct Elements { Bits<sizeof(T)> e[N]; } some = {};
  UNROLL for (int k = 0; k < N; k++)
    if (is_wanted(k)) some.e[k] = load_bits<sizeof(T)>(from + k);
  return bit_cast<Vector<T, N>>(some);
}

template <Hint HINT = CACHED, class T, int N> DEV void store_vector(T* to, Vector<T, N> p) {
  using P = Vector<T, N>;
  UNROLL for (int i = 0; i < P::BYTES / P::PIECE; i++)
    store_bits<P::PIECE, HINT>((char*)to + i * P::PIECE, p.template bits<P::PIECE>(i));
}

template <Hint HINT = CACHED, class T> DEV Wide<T> load(const T* from) { return load_vector<1, HINT>(from)[0]; }

template <Hint HINT = CACHED, class T> DEV void store(T* to, Wide<T> value) { store_vector<HINT>(to, pack_one<T>(value)); }

template <class T, int N> DEV void copy_vector_async(Vector<T, N>* shared, const T* global) {
  using P = Vector<T, N>;
  static_assert(P::BYTES >= 4, "asynchronous copies move at least 4 bytes");
  UNROLL for (int i = 0; i < P::BYTES / P::PIECE; i++)
    copy_async<P::PIECE>((char*)shared + i * P::PIECE, (const char*)global + i * P::PIECE);
}

// wait_copies for a count that is known only at run time, and at most MOST.
template <int MOST> DEV void wait_copies_up_to(int pending) {
  if constexpr (MOST == 0) wait_copies<0>();
  else if (pending >= MOST) wait_copies<MOST>();
  else wait_copies_up_to<MOST - 1>(pending);
}

// A vector at any element's address, from the aligned pieces that cover it.
// The N - 1 elements on either side must be readable.
template <int N, class T> DEV Vector<T, N> load_unaligned(const T* from) {
  using P = Vector<T, N>;
  constexpr int PIECE = P::PIECE, PIECES = P::BYTES / PIECE;
  if constexpr (sizeof(T) == PIECE) {
    return load_vector<N>(from);
  } else if constexpr (PIECE == 2) {
    return {{u16(load_bits<1>(from) | load_bits<1>(from + 1) << 8)}};
  } else {
    const u32 skip = u32(u64(from)) % PIECE;
    const char* first = (const char*)from - skip;
    Vector<T, 2 * N> window = {};
    UNROLL for (int i = 0; i < PIECES; i++)
      window.template set_bits<PIECE>(i, load_bits<PIECE>(first + i * PIECE));
    // This is the piece of the vector's last element: when the vector is aligned, one that was read already.
    const char* last = first + (skip ? P::BYTES : P::BYTES - PIECE);
    window.template set_bits<PIECE>(PIECES, load_bits<PIECE>(last));

    if constexpr (PIECE == 16) {
      UNROLL for (int k = 0; k < P::WORDS + 2; k++) window.w[k] = skip & 8 ? +window.w[k + 2] : +window.w[k];
    }
    if constexpr (PIECE >= 8 && sizeof(T) <= 4) {
      UNROLL for (int k = 0; k < P::WORDS + 1; k++) window.w[k] = skip & 4 ? +window.w[k + 1] : +window.w[k];
    }
    P p;
    UNROLL for (int k = 0; k < P::WORDS; k++)
      p.w[k] = sizeof(T) < 4 ? funnel_shift_right(window.w[k], window.w[k + 1], skip * 8) : window.w[k];
    return p;
  }
}
