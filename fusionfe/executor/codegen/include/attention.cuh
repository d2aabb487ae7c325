// Attention for a few ROWS of queries. A team of LANES takes some keys, and keeps for each row their greatest score
// `most`, their `total` weight relative to it, and in each lane eight `sums` of weighted values. All threads call.
#pragma once
#include "approximate.cuh"
#include "vector.cuh"

DEV float from_lane_xor(float x, int mask) { return bit_cast<float>(shuffle_xor(bit_cast<u32>(x), mask)); }
template <int FIRST, int LANES> DEV float add_lanes(float x) {
  UNROLL for (int d = FIRST; d < LANES; d *= 2) x += from_lane_xor(x, d);
  return x;
}

// Weights are relative to this. While all keys are hidden, they are then 0 and not NaN.
DEV float base_of(float most) { return most == -INF_F ? 0.0f : most; }

// Takes BATCH more keys. A lane has its part of the scores[ROWS][BATCH], all of their bias, and values[BATCH][8].
template <int ROWS, int LANES, int BATCH>
DEV void attend(float* most, float* total, float* sums, float* scores, const float* bias, const float* values) {
  UNROLL for (int i = 0; i < ROWS * BATCH; i++) scores[i] = add_lanes<1, LANES>(scores[i]) + bias[i];
  UNROLL for (int row = 0; row < ROWS; row++) {
    const float before = most[row];
    UNROLL for (int key = 0; key < BATCH; key++) most[row] = fmaxf(most[row], scores[row * BATCH + key]);
    const float base = base_of(most[row]), kept = exp_approx(before - base);
    total[row] *= kept;
    UNROLL for (int i = 0; i < 8; i++) sums[row * 8 + i] *= kept;
    UNROLL for (int key = 0; key < BATCH; key++) {
      const float weight = exp_approx(scores[row * BATCH + key] - base);
      total[row] += weight;
      UNROLL for (int i = 0; i < 8; i++) sums[row * 8 + i] += weight * values[key * 8 + i];
    }
  }
}

// Joins the teams. Thread t then has every THREADSth of the results[ROWS][WIDTH] from the tth on: each `value`, and
// the logarithm of its row's weight. A row whose keys are all hidden gives zeros.
template <int ROWS, int LANES, int THREADS, int WIDTH>
DEV void join_teams(const float* most, const float* total, const float* sums, float* cells, float* value, float* log_weight) {
  constexpr int WARPS = THREADS / 32, MOST = 8 * LANES, TOTAL = MOST + 1, ROW = MOST + 2;
  const int lane = threadIdx.x % 32;
  UNROLL for (int row = 0; row < ROWS; row++) {
    float* own = cells + (threadIdx.x / 32 * ROWS + row) * ROW;
    float greatest = most[row];
    UNROLL for (int d = LANES; d < 32; d *= 2) greatest = fmaxf(greatest, from_lane_xor(greatest, d));
    const float kept = exp_approx(most[row] - base_of(greatest)), weight = add_lanes<LANES, 32>(total[row] * kept);
    UNROLL for (int i = 0; i < 8; i++) {
      const float sum = add_lanes<LANES, 32>(sums[row * 8 + i] * kept);
      if (lane < LANES) own[lane * 8 + i] = sum;
    }
    if (lane == 0) own[MOST] = greatest, own[TOTAL] = weight;
  }
  __syncthreads();
  UNROLL for (int n = 0; n < (ROWS * WIDTH + THREADS - 1) / THREADS; n++) {
    const int place = n * THREADS + threadIdx.x;
    float greatest = -INF_F, weight = 0, sum = 0;
    if (place < ROWS * WIDTH) {
      const float* first = cells + place / WIDTH * ROW;
      UNROLL for (int warp = 0; warp < WARPS; warp++) greatest = fmaxf(greatest, first[warp * ROWS * ROW + MOST]);
      UNROLL for (int warp = 0; warp < WARPS; warp++) {
        const float* other = first + warp * ROWS * ROW;
        const float kept = exp_approx(other[MOST] - base_of(greatest));
        weight += kept * other[TOTAL], sum += kept * other[place % WIDTH];
      }
    }
    value[n] = weight == 0 ? 0.0f : divide_approx(sum, weight);
    log_weight[n] = greatest + log(weight);
  }
}
