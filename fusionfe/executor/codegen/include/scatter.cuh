// Stores that join their value with what is there, by the Op of a reduction state S.
#pragma once
#include "combine.cuh"
#include "reduce.cuh"

template <int BYTES> struct WordOf { using type = u32; };
template <> struct WordOf<8> { using type = u64; };

// For an element that no other thread touches. It is rounded once.
template <class S, class T, class V> DEV void update(T* to, V value) {
  store(to, Wide<T>(S::Op::apply(V(load(to)), value)));
}

// `old` is what the element has been at some time during this launch.
template <class Op, class T> DEV void update_seen(T* to, T value, T old) {
  constexpr bool LARGER = IS_SAME<Op, Larger>;
  if constexpr (IS_SAME<T, float> && (LARGER || IS_SAME<Op, Smaller>)) {
    // Floats with no sign are ordered as their bits are, and the others in reverse. Most values change nothing.
    const u32 bits = value == value ? bit_cast<u32>(value) : LARGER ? 0x7fffffffu : ~0u;
    if (old != old || Op::beats(old, value)) return;
    if (bits >> 31) LARGER ? reduce_min((u32*)to, bits) : reduce_max((u32*)to, bits);
    else LARGER ? reduce_max((int*)to, int(bits)) : reduce_min((int*)to, int(bits));
  } else {
    using Word = typename WordOf<sizeof(T)>::type;
    for (Word seen = bit_cast<Word>(old);;) {
      const Word expected = seen, wanted = bit_cast<Word>(T(Op::apply(bit_cast<T>(seen), value)));
      if (wanted == expected || (seen = compare_and_swap((Word*)to, expected, wanted)) == expected) return;
    }
  }
}

// Atomics at one address take turns, so the lanes that share one first add up their values.
// True in the lane that is left with the sums.
template <class T, int N> DEV bool gather_in_warp(const T* to, T (&sums)[N]) {
  const u32 lanes = lanes_present(), lane = threadIdx.x % 32, low = u32(u64(to));
  // A look at two other lanes spares most warps the search. It finds rows of up to 4, and of 6, 8, 12 or 16 lanes.
  const auto meets = [=](int other) { return shuffle_among(lanes, low, other) == low && lanes >> other & 1; };
  if (!any_among(lanes, meets(lane ^ 16) | meets((lane + 12) % 32))) return true;
  const u32 peers = equals_among(lanes, u64(to));
  // Each lane points to its next peer, and each round doubles how many of them its sums cover.
  for (int next = lowest_bit(peers & ~1u << lane); any_among(lanes, next >= 0);) {
    const int from = next < 0 ? lane : next;
    UNROLL for (int k = 0; k < N; k++) {
      const T more = map_words(sums[k], [=](u32 word, int) { return shuffle_among(lanes, word, from); });
      if (next >= 0) sums[k] += more;
    }
    next = shuffle_among(lanes, next, from);
  }
  return lowest_bit(peers) == lane;
}

template <class S, class T, int N> DEV void update_atomic(T* to, const T (&values)[N]) {
  if constexpr (!IS_SAME<typename S::Op, Plus>) {
    const auto old = load_vector<N, COHERENT>(to);
    UNROLL for (int k = 0; k < N; k++) update_seen<typename S::Op>(to + k, values[k], old[k]);
  } else {
    T sums[N];
    UNROLL for (int k = 0; k < N; k++) sums[k] = values[k];
    if (!gather_in_warp(to, sums)) return;
    if constexpr (IS_SAME<T, float> && N % 4 == 0) {
      UNROLL for (int k = 0; k < N; k += 4) reduce_add_4(to + k, sums + k);
    } else {
      UNROLL for (int k = 0; k < N; k++) reduce_add(to + k, sums[k]);
    }
  }
}
