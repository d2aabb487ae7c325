// Products of a few rows with weights, on the tensor cores. All lanes of a warp must call.
#pragma once
#include "vector.cuh"

// Each lane has RUNS vectors along the contraction: of each of its COLUMNS of the weights, and of one row in each
// of the HALVES of eight. Both operands are in the same order along it, so which order that is does not matter.
// Lane l gets rows 2 * (l % 4) and the next of each half, for its own columns: sums[half][column][2].
// A lane with nothing `left` of the contraction adds nothing.
template <int HALVES, int COLUMNS, int RUNS, class T>
DEV void multiply(float* sums, const Vector<T, 8>* rows, const Vector<T, 8>* weights, int left) {
  const auto word = [=](const Vector<T, 8>& run, int i) { return left > 0 ? run.w[i] : 0; };
  UNROLL for (int run = 0; run < RUNS; run++)
    UNROLL for (int i = 0; i < 4; i += 2)
      UNROLL for (int column = 0; column < COLUMNS; column += 2) {
        const auto &upper = weights[column * RUNS + run], &lower = weights[(column + 1) * RUNS + run];
        const u32 a[4] = {word(upper, i), word(lower, i), word(upper, i + 1), word(lower, i + 1)};
        UNROLL for (int h = 0; h < HALVES; h++) {
          const u32 b[2] = {word(rows[h * RUNS + run], i), word(rows[h * RUNS + run], i + 1)};
          mma_16x8x16<IS_SAME<T, bf16>>(sums + (h * COLUMNS + column) * 2, a, b);
        }
      }
}
