// Bitonic sorting of a row that lies in registers. All threads of the block, or of its cluster, must call `sort_row`.
#pragma once
#include "combine.cuh"

// Codes that are ordered as torch orders values: NaN is greatest, and the zeros are equal.
template <class T, class Code> struct IntegerCode {
  static constexpr Code BIAS = T(-1) < T(0) ? Code(1) << (8 * sizeof(Code) - 1) : 0;
  static DEV Code of(T x) { return Code(x) ^ BIAS; }
  static DEV bool sign_is_lost(T) { return false; }
  static DEV T value(Code code, bool) { return T(code ^ BIAS); }
};
template <class T, class Code> struct FloatCode {
  static constexpr Code SIGN = Code(1) << (8 * sizeof(Code) - 1);
  static DEV Code of(T x) {
    const Code bits = bit_cast<Code>(x);
    return x != x ? ~Code(0) : bits > SIGN ? ~bits : bits | SIGN;
  }
  static DEV bool sign_is_lost(T x) { return bit_cast<Code>(x) == SIGN; }
  static DEV T value(Code code, bool negative) { return bit_cast<T>(negative ? SIGN : code >= SIGN ? code ^ SIGN : ~code); }
};
template <class T> struct Codes : IntegerCode<T, u32> {};
template <> struct Codes<i64> : IntegerCode<i64, u64> {};
template <> struct Codes<float> : FloatCode<float, u32> {};
template <> struct Codes<double> : FloatCode<double, u64> {};

// A code and a tag in so many bytes, compared in that order. One that is never set comes after all others.
template <int BYTES> struct Pair;
template <> struct Pair<4> {  // for bf16, whose codes have 16 bits, with tags that have as many
  u32 bits = ~0u;
  DEV void set(u32 code, u32 tag) { bits = (code & 0xffff0000) | tag; }
  DEV u32 code(bool low_bits) const { return low_bits ? bits | 0xffff : bits & 0xffff0000; }
  DEV u32 tag() const { return bits & 0xffff; }
  DEV bool operator<(const Pair& other) const { return bits < other.bits; }
};
template <> struct Pair<8> {
  u64 bits = ~0ull;
  DEV void set(u32 code, u32 tag) { bits = u64(code) << 32 | tag; }
  DEV u32 code(bool) const { return bits >> 32; }
  DEV u32 tag() const { return u32(bits); }
  DEV bool operator<(const Pair& other) const { return bits < other.bits; }
};
template <> struct Pair<16> {
  u64 high = ~0ull, low = ~0u;
  DEV void set(u64 code, u32 tag) { high = code, low = tag; }
  DEV u64 code(bool) const { return high; }
  DEV u32 tag() const { return u32(low); }
  DEV bool operator<(const Pair& other) const { return high < other.high || (high == other.high && tag() < other.tag()); }
};

// The index breaks ties, so every sort is stable.
template <class T, bool DESCENDING, int BYTES> struct SortKey : Pair<BYTES> {
  SortKey() = default;
  DEV SortKey(T value, int index) {
    const auto code = Codes<T>::of(value);
    this->set(DESCENDING ? ~code : code, u32(index) << 1 | Codes<T>::sign_is_lost(value));
  }
  DEV T value() const {
    const auto code = this->code(this->code(false) >> 31 == 0);  // as the codes of floats that end in zeros
    return Codes<T>::value(DESCENDING ? ~code : code, this->tag() & 1);
  }
  DEV int index() const { return this->tag() >> 1; }
};

template <class K> DEV void order(K& a, K& b) {
  const bool swaps = b < a;
  const K least = swaps ? b : a;
  b = swaps ? a : b;
  a = least;
}
// Sorts N keys that rise and then fall, or the reverse.
template <int N, class K> DEV void merge_bitonic(K* keys) {
  if constexpr (N > 1) {
    UNROLL for (int i = 0; i < N / 2; i++) order(keys[i], keys[i + N / 2]);
    merge_bitonic<N / 2>(keys), merge_bitonic<N / 2>(keys + N / 2);
  }
}
// The least KEPT of N keys come first, in order.
template <int N, int KEPT, class K> DEV void sort_own(K* keys) {
  if constexpr (N > 1) {
    constexpr int HALF = N / 2, SORTED = KEPT < HALF ? KEPT : HALF;
    sort_own<HALF, KEPT>(keys), sort_own<HALF, KEPT>(keys + HALF);
    UNROLL for (int i = 0; i < SORTED; i++) order(keys[i], keys[HALF + SORTED - 1 - i]);
    merge_bitonic<SORTED>(keys);
    if constexpr (KEPT > HALF) merge_bitonic<HALF>(keys + HALF);
  }
}

// With a thread of another block. The first barrier also shows that this block has started.
template <int THREADS, int N, class K> DEV void swap_with_peer(const K* ours, K* theirs, u32* cells, int partner) {
  constexpr int WORDS = sizeof(K) / 4;
  cluster_sync();
  UNROLL for (int i = 0; i < N; i++) {
    const auto words = bit_cast<StateWords<K>>(ours[i]);
    UNROLL for (int w = 0; w < WORDS; w++)
      store_to_peer(cells + (i * WORDS + w) * THREADS + partner % THREADS, partner / THREADS, words.w[w]);
  }
  cluster_sync();
  UNROLL for (int i = 0; i < N; i++)
    theirs[i] = map_words(K(), [=](u32, int w) { return cells[(i * WORDS + w) * THREADS + threadIdx.x]; });
}

// Meets the thread whose number differs in the bits of `mask`, and keeps the lesser or the greater of each pair.
template <int THREADS, int TEAM, int N, bool MIRRORED, class K>
DEV void exchange(K* keys, K* cells, int number, int mask, bool keeps_lesser) {
  K theirs[N];
  if (TEAM <= 32 || mask < 32) {
    UNROLL for (int i = 0; i < N; i++) theirs[i] = map_words(keys[i], [mask](u32 word, int) { return shuffle_xor(word, mask); });
  } else if (TEAM > THREADS && mask >= THREADS) {
    if constexpr (TEAM > THREADS) swap_with_peer<THREADS, N>(keys, theirs, (u32*)cells, number ^ mask);
  } else {
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++) cells[i * THREADS + threadIdx.x] = keys[i];
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++) theirs[i] = cells[i * THREADS + (threadIdx.x ^ mask)];
  }
  UNROLL for (int i = 0; i < N; i++) {
    const K other = theirs[MIRRORED ? N - 1 - i : i];
    keys[i] = (other < keys[i]) == keeps_lesser ? other : keys[i];
  }
}

// TEAM neighbouring threads each have N keys of a row, and get N neighbours of the sorted row.
// If KEPT is at most N, only the first thread's first KEPT are right.
// A team of more than THREADS is a cluster, in which this block has that `rank`.
template <int THREADS, int TEAM, int N, int KEPT, class K> DEV void sort_row(K* keys, K* cells = nullptr, int rank = 0) {
  const int number = rank * THREADS + threadIdx.x;
  sort_own<N, KEPT>(keys);
  NO_UNROLL for (int half = 1; half < TEAM; half *= 2) {
    if constexpr (KEPT <= N) {
      exchange<THREADS, TEAM, KEPT, true>(keys, cells, number, half, true);
    } else {
      exchange<THREADS, TEAM, N, true>(keys, cells, number, 2 * half - 1, !(number & half));
      NO_UNROLL for (int d = half / 2; d > 0; d /= 2) exchange<THREADS, TEAM, N, false>(keys, cells, number, d, !(number & d));
    }
    merge_bitonic<(KEPT < N ? KEPT : N)>(keys);
  }
}
