// Combines a reduction state S over a warp, a block, a cluster or the grid, always in the same order.
// All threads of the block must call these, and all that share a group get the same bits back.
#pragma once
#include "order.cuh"
#include "vector.cuh"

template <class S> struct StateWords {
  enum { COUNT = sizeof(S) / 4 };
  u32 w[COUNT];
};
template <class S, class F> DEV S map_words(const S& state, F f) {
  auto words = bit_cast<StateWords<S>>(state);
  UNROLL for (int i = 0; i < words.COUNT; i++) words.w[i] = f(words.w[i], i);
  return bit_cast<S>(words);
}

template <int N> struct PowerOfTwo { enum { BELOW = 2 * PowerOfTwo<N / 2>::BELOW }; };
template <> struct PowerOfTwo<1> { enum { BELOW = 1 }; };
template <> struct PowerOfTwo<0> { enum { BELOW = 1 }; };

// Merges the lanes whose numbers differ in the bits from FIRST up to LANES. The lowest of them has the result.
template <int FIRST, int LANES, class S> DEV S merge_lanes(S state) {
  UNROLL for (int d = FIRST; d < LANES; d *= 2)
    state.merge(map_words(state, [d](u32 word, int) { return shuffle_xor(word, d); }));
  return state;
}
template <int LANES, class S> DEV S combine_warp(S state) {
  if constexpr (LANES == 1) return state;
  const int first = threadIdx.x % 32 / LANES * LANES;
  return map_words(merge_lanes<1, LANES>(state), [first](u32 word, int) { return shuffle(word, first); });
}

// The merge of up to 32 states in shared memory.
template <int N, class S> DEV S merge_slots(const S* slots) {
  if constexpr (N <= (FIXED_ORDER ? 2 : 4)) {
    S state = slots[0];
    UNROLL for (int i = 1; i < N; i++) state.merge(slots[i]);
    return state;
  } else {
    constexpr int LANES = 2 * PowerOfTwo<N - 1>::BELOW;
    return combine_warp<LANES>(threadIdx.x % LANES < N ? slots[threadIdx.x % LANES] : S());
  }
}

// Over each run of REDUCTION threads. With more than a warp's, `slots` has a place for each warp.
template <int REDUCTION, class S> DEV void combine_row(S* state) { *state = combine_warp<REDUCTION>(*state); }
template <int REDUCTION, class S> DEV void combine_row(S* state, S* slots) {
  const S own = merge_lanes<1, 32>(*state);
  if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = own;
  __syncthreads();
  *state = merge_slots<REDUCTION / 32>(slots + threadIdx.x / REDUCTION * (REDUCTION / 32));
}

// The merge of COUNT entries, a power of two: neighbours in pairs, then those pairs, as merge_lanes does.
template <int COUNT, class S, class Get> DEV S merge_in_pairs(Get get, int group, int first) {
  if constexpr (COUNT == 1) {
    return get(group, first);
  } else {
    S state = merge_in_pairs<COUNT / 2, S>(get, group, first);
    state.merge(merge_in_pairs<COUNT / 2, S>(get, group, first + COUNT / 2));
    return state;
  }
}

// totals[g] becomes the merge of get(g, 0) to get(g, COUNT - 1). As many lanes share a group as are free.
template <int THREADS, int GROUPS, int COUNT, class S, class Get> DEV void merge_groups(S* totals, Get get) {
  constexpr int FREE = THREADS / GROUPS < COUNT ? THREADS / GROUPS : COUNT;
  constexpr int LANES = PowerOfTwo<(FREE < 32 ? FREE : 32)>::BELOW;
  constexpr int EACH = (COUNT + LANES - 1) / LANES, ROUNDS = (EACH + 8) / 9, BATCH = (EACH + ROUNDS - 1) / ROUNDS;
  const int lane = threadIdx.x % LANES;
  NO_UNROLL for (int first = 0; first < GROUPS; first += THREADS / LANES) {
    const int group = first + threadIdx.x / LANES;
    S total;
    if constexpr (FIXED_ORDER) {
      static_assert(EACH * LANES == COUNT && PowerOfTwo<EACH>::BELOW == EACH, "a fixed order has powers of two");
      if (group < GROUPS) total = merge_in_pairs<EACH, S>(get, group, lane * EACH);
    } else {
      NO_UNROLL for (int round = 0; round < ROUNDS; round++) {
        S states[BATCH];
        UNROLL for (int u = 0; u < BATCH; u++) {
          const int entry = (round * BATCH + u) * LANES + lane;
          if (group < GROUPS && entry < COUNT) states[u] = get(group, entry);
        }
        UNROLL for (int u = 0; u < BATCH; u++) total.merge(states[u]);
      }
    }
    total = merge_lanes<1, LANES>(total);
    if (lane == 0 && group < GROUPS) totals[group] = total;
  }
  __syncthreads();
}

// For REDUCTION rows of ITERATION threads, each with N neighbouring columns: totals[g] becomes the merge over all
// rows of the g-th run of FOLD columns. `cells` has a place for each column in each row that shuffles leave.
template <int THREADS, int ITERATION, int REDUCTION, int FOLD, int N, class S>
DEV void combine_columns(S* states, S* cells, S* totals) {
  constexpr bool SHUFFLE = 32 % ITERATION == 0;
  constexpr int ROWS = SHUFFLE ? THREADS / 32 : REDUCTION, PITCH = SHUFFLE ? 32 : ITERATION;
  const int row = threadIdx.x / PITCH, column = threadIdx.x % PITCH;
  UNROLL for (int k = 0; k < N; k++) {
    if constexpr (SHUFFLE) states[k] = merge_lanes<ITERATION, 32>(states[k]);
    if (row < ROWS && column < ITERATION) cells[(k * ITERATION + column) * ROWS + row] = states[k];
  }
  __syncthreads();
  merge_groups<THREADS, ITERATION * N / FOLD, ROWS * FOLD>(totals, [cells](int group, int entry) {
    const int c = group * FOLD + entry / ROWS;
    return cells[(c % N * ITERATION + c / N) * ROWS + entry % ROWS];
  });
}

// Clusters. Each block pushes its states into every peer's inbox, which has SPLIT places for each group.

template <class S> DEV void send(const S& state, S* place, int rank) {
  const auto words = bit_cast<StateWords<S>>(state);
  UNROLL for (int i = 0; i < words.COUNT; i++) store_to_peer((u32*)place + i, rank, words.w[i]);
}
template <int SPLIT, class S> DEV void combine_cluster(S* state, S* inbox, int part) {
  if (threadIdx.x < SPLIT) send(*state, inbox + part, threadIdx.x);
  cluster_sync();
  *state = merge_slots<SPLIT>(inbox);
}
template <int THREADS, int GROUPS, int SPLIT, class S> DEV void combine_cluster(S* totals, S* inbox, int part) {
  NO_UNROLL for (int i = threadIdx.x; i < GROUPS * SPLIT; i += THREADS)
    send(totals[i % GROUPS], inbox + i % GROUPS * SPLIT + part, i / GROUPS);
  cluster_sync();
  merge_groups<THREADS, GROUPS, SPLIT>(totals, [inbox](int group, int entry) { return inbox[group * SPLIT + entry]; });
}

// The grid. `partials` has SPLIT states for each group, a word at a time so that lanes read neighbours.

// Waits for SPLIT blocks, which must all be resident. Their arrivals add up to a flip of the counter's top bit.
template <int SPLIT> DEV void grid_barrier(u32* counter, int part) {
  __syncthreads();
  if (threadIdx.x == 0) {
    const u32 before = atomic_add(counter, part == 0 ? 0x80000000u - (SPLIT - 1) : 1u);
    while ((before ^ load_acquire(counter)) >> 31 == 0) {}
  }
  __syncthreads();
}

// True in the last of SPLIT blocks to come, which sees what the others wrote. The counter returns to zero.
template <int SPLIT> DEV bool comes_last(u32* counter, int* ticket) {
  __syncthreads();
  if (threadIdx.x == 0) *ticket = atomic_wrapping_increment(counter, SPLIT - 1);
  __syncthreads();
  return *ticket == SPLIT - 1;
}

template <int THREADS, int GROUPS, int SPLIT, class S> DEV void publish(const S* totals, u32* partials, int part) {
  NO_UNROLL for (int group = threadIdx.x; group < GROUPS; group += THREADS) {
    const auto words = bit_cast<StateWords<S>>(totals[group]);
    UNROLL for (int i = 0; i < words.COUNT; i++) store(partials + (i * GROUPS + group) * SPLIT + part, words.w[i]);
  }
}
template <int THREADS, int GROUPS, int SPLIT, class S> DEV void collect(S* totals, const u32* partials) {
  merge_groups<THREADS, GROUPS, SPLIT>(totals, [partials](int group, int entry) {
    return map_words(S(), [&](u32, int i) { return load<COHERENT>(partials + (i * GROUPS + group) * SPLIT + entry); });
  });
}
