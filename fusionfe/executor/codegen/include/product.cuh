// Products of a few rows with weights, on the tensor cores, and arithmetic on words of two 16-bit floats.
#pragma once
#include "vector.cuh"

template <class T> DEV int word_of_floats(float a, float b) { return Format<T>::narrow(a, b); }

template <class T> DEV int mul_words(int a, int b) { return fma_words<IS_SAME<T, bf16>>(a, b, 0x80008000); }
template <class T> DEV int add_words(int a, int b) { return fma_words<IS_SAME<T, bf16>>(b, word_of_floats<T>(1, 1), a); }
template <class T> DEV int sub_words(int a, int b) { return fma_words<IS_SAME<T, bf16>>(b, word_of_floats<T>(-1, -1), a); }

// For whole numbers under 128 in the masked bits of both halves: each added to the power of two whose last place is 1.
template <class T> DEV int word_in_mantissa(int both, int mask) {
  return and_xor(both, mask, IS_SAME<T, bf16> ? 0x43004300 : 0x64006400);
}

// For a byte in the masked bits of each half.
template <class T> DEV int word_of_bytes(int both, int mask, bool is_signed) {
  const int bias = is_signed ? 0x64806480 : 0x64006400, tops = mask & 0x00800080;
  if constexpr (IS_SAME<T, half>) return sub_words<T>(and_xor(both, mask, bias), bias);
  // Seven bits fit the mantissa of 128. The eighth decides whether 128 is taken off again, or 256, or nothing.
  const int taken = is_signed ? and_xor(both, tops, 0x43004300) : and_xor(both, tops, 0x00800080) * 0x86;
  return sub_words<T>(word_in_mantissa<T>(both, mask & 0x007f007f), taken);
}

// Word i of a run whose words pair the elements that lie APART from each other.
template <int APART, class T> DEV u32 paired(const Vector<T, 8>& run, int i) {
  if constexpr (APART == 1) return run.w[i];
  const int first = i / APART * 2 * APART + i % APART;
  const u32 a = run.w[first / 2], b = run.w[(first + APART) / 2];
  return first % 2 ? a >> 16 | (b & 0xffff0000) : (a & 0xffff) | b << 16;
}

// Each lane has RUNS of eight along the contraction: of each of its COLUMNS of the weights, and of one row in each
// of the HALVES of eight. Both operands are in the same order along it, so which order that is does not matter.
// Lane l gets rows 2 * (l % 4) and the next of each half, for its own columns: sums[half][column][2].
// A lane with nothing `left` of the contraction adds nothing. All lanes of a warp must call.
template <int HALVES, int COLUMNS, int RUNS, int APART, class T, class Words>
DEV void multiply(float* sums, const Vector<T, 8>* rows, const Words* weights, int left) {
  const auto kept = [=](u32 word) { return left > 0 ? word : 0; };
  UNROLL for (int run = 0; run < RUNS; run++)
    UNROLL for (int i = 0; i < 4; i += 2)
      UNROLL for (int column = 0; column < COLUMNS; column += 2) {
        const Words &upper = weights[column * RUNS + run], &lower = weights[(column + 1) * RUNS + run];
        const u32 a[4] = {kept(upper.w[i]), kept(lower.w[i]), kept(upper.w[i + 1]), kept(lower.w[i + 1])};
        UNROLL for (int h = 0; h < HALVES; h++) {
          const u32 b[2] = {kept(paired<APART>(rows[h * RUNS + run], i)), kept(paired<APART>(rows[h * RUNS + run], i + 1))};
          mma_16x8x16<IS_SAME<T, bf16>>(sums + (h * COLUMNS + column) * 2, a, b);
        }
      }
}
