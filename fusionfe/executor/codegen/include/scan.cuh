// Scans of a state S, always in the same order. All threads of the block must call these.
// `a.merge(b)` appends b to a. Elements past a row's end hold anything, since they only reach later ones.
#pragma once
#include "combine.cuh"

template <class S> DEV S joined(S earlier, const S& later) {
  earlier.merge(later);
  return earlier;
}
template <class S> DEV S from_lane(const S& state, int lane) {
  return map_words(state, [lane](u32 word, int) { return shuffle(word, lane); });
}

// What comes before an element, which may be nothing.
template <class S> struct Prefix {
  S state;
  bool exists = false;
  DEV S then(const S& later) const { return exists ? joined(state, later) : later; }
  DEV void append(const S& later, bool is_there = true) {
    if (is_there) state = then(later), exists = true;
  }
};

// Over LENGTH lanes that are STRIDE apart, of which this one is number `place`.
template <int LENGTH, int STRIDE, class S> DEV S scan_lanes(S state, int place) {
  UNROLL for (int d = 1; d < LENGTH; d *= 2) {
    const S before = from_lane(state, threadIdx.x - d * STRIDE);
    if (place >= d) state = joined(before, state);
  }
  return state;
}

// Blocks number themselves as they start, so that none waits for one that has not started.
template <int THREADS> DEV void take_ticket(u32* counter, int* ticket) {
  if (threadIdx.x == 0) *ticket = atomic_add(counter, 1);
  __syncthreads();
}

// Where the tiles of one row leave their totals. It starts as zeros, and each word is stored beside a flag.
struct Tiles {
  u64* words;
  i64 number, count;
};

// The total of the earlier tiles, found by RADIX lanes together. The totals form a tree, in which the last tile of
// each full node stores that node's total. So no tile waits for a long chain, and the order never varies.
template <int RADIX, int GROUPS, class S> DEV Prefix<S> look_back(S total, Tiles tiles, int group) {
  constexpr int WORDS = StateWords<S>::COUNT;
  const int lane = threadIdx.x % RADIX;
  Prefix<S> prefix;
  u64* level = tiles.words + group * WORDS;
  for (bool ends_node = true; ends_node || tiles.number; tiles.number /= RADIX, tiles.count /= RADIX) {
    const int digit = tiles.number % RADIX;
    if (ends_node && lane == 0 && group < GROUPS) {
      const auto words = bit_cast<StateWords<S>>(total);
      UNROLL for (int i = 0; i < WORDS; i++) store_relaxed(level + tiles.number * (GROUPS * WORDS) + i, 1ull << 32 | words.w[i]);
    }
    StateWords<S> seen = {};
    for (bool is_whole = lane >= digit || group >= GROUPS; !is_whole;) {
      is_whole = true;
      UNROLL for (int i = 0; i < WORDS; i++) {
        const u64 word = load_relaxed(level + (tiles.number - digit + lane) * (GROUPS * WORDS) + i);
        seen.w[i] = u32(word), is_whole &= word >> 32 != 0;
      }
    }
    const S siblings = from_lane(scan_lanes<RADIX, 1>(bit_cast<S>(seen), lane), threadIdx.x - lane + digit - 1);
    if (digit) prefix = {prefix.exists ? joined(siblings, prefix.state) : siblings, true}, total = joined(siblings, total);
    ends_node &= digit == RADIX - 1;
    level += tiles.count * (GROUPS * WORDS);
  }
  return prefix;
}

// Rows 1 to COUNT of `cells`, each GROUPS long, become running totals. With tiles, row 0 gets those before them.
template <int THREADS, int GROUPS, int COUNT, bool TILED, class S> DEV void scan_cells(S* cells, Tiles tiles) {
  constexpr int FREE = TILED || THREADS / GROUPS < COUNT ? THREADS / GROUPS : COUNT;
  constexpr int LANES = PowerOfTwo<(FREE < 32 ? FREE : 32)>::BELOW, EACH = (COUNT + LANES - 1) / LANES;
  const int lane = threadIdx.x % LANES;
  NO_UNROLL for (int first = 0; first < GROUPS; first += THREADS / LANES) {
    const int group = first + threadIdx.x / LANES;
    if (first + int(threadIdx.x) / 32 * (32 / LANES) >= GROUPS) break;
    Prefix<S> own, before;
    UNROLL for (int i = lane * EACH, n = 0; n < EACH; n++)
      if (i + n < COUNT && group < GROUPS) own.append(cells[(1 + i + n) * GROUPS + group]);
    const S running = scan_lanes<LANES, 1>(own.state, lane);
    if constexpr (TILED) {
      before = look_back<LANES, GROUPS>(from_lane(running, threadIdx.x - lane + (COUNT - 1) / EACH), tiles, group);
      if (lane == 0 && group < GROUPS) cells[group] = before.state;
    }
    if constexpr (LANES > 1) before.append(from_lane(running, threadIdx.x - 1), lane > 0);
    UNROLL for (int i = lane * EACH, n = 0; n < EACH; n++)
      if (i + n < COUNT && group < GROUPS) {
        S& cell = cells[(1 + i + n) * GROUPS + group];
        before.append(cell);
        cell = before.state;
      }
  }
}

// A thread has `elements[STEPS][RUN][COLUMNS]`. A row goes through the steps, within those through ALONG threads
// that are STRIDE apart, and within those through a run. Of these threads, IN_WARP can exchange by shuffles.
// `carry` has each column's total from the earlier rounds. There are TEAMS such sets of threads.
template <int THREADS, int TEAMS, int ALONG, int STRIDE, int IN_WARP, int STEPS, int RUN, int COLUMNS, bool TILED, class S>
DEV void scan_round(S* elements, S* carry, bool has_carry, S* cells, Tiles tiles) {
  constexpr int WARPS = ALONG / IN_WARP, GROUPS = TEAMS * STRIDE * COLUMNS;
  constexpr bool SHARED = WARPS > 1 || TILED;
  const int along = threadIdx.x / STRIDE % ALONG, place = along % IN_WARP, team = threadIdx.x / (STRIDE * ALONG);
  const auto cell = [&](int row, int column) -> S& {
    return cells[row * GROUPS + (column * TEAMS + team % TEAMS) * STRIDE + threadIdx.x % STRIDE];
  };
  S totals[STEPS][COLUMNS];
  UNROLL for (int s = 0; s < STEPS; s++)
    UNROLL for (int c = 0; c < COLUMNS; c++) {
      S* run = elements + s * RUN * COLUMNS + c;
      UNROLL for (int r = 1; r < RUN; r++) run[r * COLUMNS] = joined(run[(r - 1) * COLUMNS], run[r * COLUMNS]);
      totals[s][c] = scan_lanes<IN_WARP, STRIDE>(run[(RUN - 1) * COLUMNS], place);
    }
  if constexpr (SHARED) {
    __syncthreads();  // The round before may still be reading.
    if (place == IN_WARP - 1 && team < TEAMS) {
      UNROLL for (int s = 0; s < STEPS; s++)
        UNROLL for (int c = 0; c < COLUMNS; c++) cell(1 + s * WARPS + along / IN_WARP, c) = totals[s][c];
    }
    __syncthreads();
    scan_cells<THREADS, GROUPS, STEPS * WARPS, TILED>(cells, tiles);
    __syncthreads();
  }
  UNROLL for (int c = 0; c < COLUMNS; c++) {
    Prefix<S> carried = {carry[c], has_carry};
    UNROLL for (int s = 0; s < STEPS; s++) {
      Prefix<S> before = carried;
      if constexpr (SHARED) {
        const int row = s * WARPS + along / IN_WARP;
        if (row > 0 || (TILED && tiles.number > 0)) before.append(cell(row, c));
      }
      if constexpr (IN_WARP > 1) before.append(from_lane(totals[s][c], threadIdx.x - STRIDE), place > 0);
      UNROLL for (int r = 0; r < RUN; r++) {
        S& element = elements[(s * RUN + r) * COLUMNS + c];
        element = before.then(element);
      }
      if constexpr (!SHARED && IN_WARP == 1) carried.append(totals[s][c]);
      else if constexpr (!SHARED) carried.append(from_lane(totals[s][c], threadIdx.x + (IN_WARP - 1 - place) * STRIDE));
    }
    if constexpr (SHARED) carried.append(cell(STEPS * WARPS, c));
    carry[c] = carried.state;
  }
}

// One round of a row that a block goes through by itself.
template <int... SHAPE, class S> DEV void scan(S* elements, S* carry, i64 round, S* cells = nullptr) {
  scan_round<SHAPE..., false>(elements, carry, round > 0, cells, {});
}
// One of a row's tiles.
template <int... SHAPE, class S> DEV void scan_tile(S* elements, S* carry, S* cells, u32* words, i64 number, i64 count) {
  scan_round<SHAPE..., true>(elements, carry, false, cells, {(u64*)words, number, count});
}
