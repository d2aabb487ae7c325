// Division of many values by one divisor, with the steps that `a / b` takes but without its branch.
// A quotient between 2^-40 and 2^40 is correctly rounded. Any other has its sign, and stays beyond that range.
#pragma once
#include "primitives.cuh"

// Both operands are multiplied by this, which makes the divisor positive and keeps it from the ends of the range.
DEV float divisor_scale(float b) {
  const float size = fabsf(b);
  return copysignf(size == 0 ? INF_F : size < 0x1p-32f ? 0x1p96f : size < 0x1p32f ? 1 : size == INF_F ? 0 : 0x1p-80f, b);
}
// For a divisor of zero or infinity the scale alone gives the quotient. A NaN stays one.
DEV float scaled_divisor(float b, float scale) { return b == 0 || scale == 0 ? 1 : b * scale; }

DEV float divisor_reciprocal(float b) {
  const float r = rcp_approx(b);
  return fmaf(r, fmaf(-b, r, 1.0f), r);
}

DEV float shared_quotient(float a, float scale, float b, float reciprocal) {
  a *= scale;
  // Beside an infinite quotient the excess is infinite or NaN, and any finite number will do.
  const float q = a * reciprocal, excess = fmaf(q, b, -a);
  return fmaf(-limit_magnitude(excess, 0x1p60f), reciprocal, q);
}
