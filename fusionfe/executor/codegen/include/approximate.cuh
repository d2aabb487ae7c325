// Functions that are a few float ulp off, for values that are rounded to 16 bits or fewer afterwards.
#pragma once
#include "primitives.cuh"

DEV float exp_approx(float x) { return exp2_approx(x * 1.4426950408889634f); }
DEV float sigmoid_approx(float x) { return rcp_approx(1.0f + exp_approx(-x)); }
