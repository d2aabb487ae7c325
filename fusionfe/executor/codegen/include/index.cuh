// Index arithmetic. Numerators are never negative, and unsigned division is the cheaper kind.
#pragma once
#include "vector.cuh"

DEV int udiv(int x, u32 by) { return u32(x) / by; }
DEV int umod(int x, u32 by) { return u32(x) % by; }
DEV i64 udiv(i64 x, u64 by) { return u64(x) / by; }
DEV i64 umod(i64 x, u64 by) { return u64(x) % by; }

// For a divisor known only at launch. The host packs a multiplier into the low word of `magic`, a shift above it.
DEV int udiv(int x, int, u64 magic) { return (mul_high(u32(x), u32(magic)) + u32(x)) >> u32(magic >> 32); }
DEV int umod(int x, int by, u64 magic) { return x - udiv(x, by, magic) * by; }

template <class I> DEV I clamp_index(I x, I low, I high) { return min(max(x, low), high); }

// A user's index, forced into range. The host learns of a bad one through `flag`, without synchronising.
template <class I> DEV I checked_index(i64 index, I extent, bool used, int* flag) {
  const bool inside = u64(index) < u64(extent);
  if (used && !inside) store(flag, 1);
  return inside ? I(index) : index < 0 ? 0 : extent - 1;
}
