// Stores that join their value with what is there, by the Op of a reduction state S.
#pragma once
#include "reduce.cuh"

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;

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

template <class S, class T, int N> DEV void update_atomic(T* to, const T (&values)[N]) {
  if constexpr (!IS_SAME<typename S::Op, Plus>) {
    const auto old = load_vector<N, COHERENT>(to);
    UNROLL for (int k = 0; k < N; k++) update_seen<typename S::Op>(to + k, values[k], old[k]);
  } else if constexpr (IS_SAME<T, float> && N % 4 == 0) {
    UNROLL for (int k = 0; k < N; k += 4) reduce_add_4(to + k, values + k);
  } else {
    UNROLL for (int k = 0; k < N; k++) reduce_add(to + k, values[k]);
  }
}
