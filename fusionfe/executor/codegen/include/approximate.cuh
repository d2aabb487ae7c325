// Functions that are a few float ulp off, for values that are rounded to 16 bits or fewer afterwards.
#pragma once
#include "primitives.cuh"

DEV float exp_approx(float x) { return exp2_approx(x * 1.4426950408889634f); }
DEV float sigmoid_approx(float x) { return rcp_approx(1.0f + exp_approx(-x)); }

// These two are within a few ulp of 1, however small they are themselves. They serve where 1 is added, as in GELU.

DEV float tanh_approx(float x) { return fmaf(rcp_approx(1.0f + exp2_approx(x * -2.8853900817779268f)), 2.0f, -1.0f); }

// The polynomial is a minimax fit of log2(erfc(a)) / a, weighted by its effect on erf.
DEV float erf_approx(float x) {
  constexpr float TERMS[] = {3.70993075e-4f, -1.24430342e-3f, -1.18126709e-3f, 2.86139883e-2f, -0.148647413f, -0.918381333f, -1.62791097f};
  const float a = fabs(x);
  float sum = -3.64244188e-5f;
  UNROLL for (int i = 0; i < 7; i++) sum = fmaf(sum, a, TERMS[i]);
  return copysign(1.0f - exp2_approx(sum * a), x);
}
