// Philox4x32-10 and its distributions. reference/philox.py computes the same function.
#pragma once
#include "primitives.cuh"

struct RandomBits { u32 x, y, z, w; };

DEV RandomBits philox(u64 seed, u64 offset, u64 block) {
  RandomBits r = {u32(offset), u32(offset >> 32), u32(block), u32(block >> 32)};
  u32 key0 = u32(seed), key1 = u32(seed >> 32);
  UNROLL for (int round = 0; round < 10; round++) {
    const u64 a = mul_wide(r.x, 0xD2511F53u), b = mul_wide(r.z, 0xCD9E8D57u);
    r = {u32(b >> 32) ^ r.y ^ key0, u32(b), u32(a >> 32) ^ r.w ^ key1, u32(a)};
    key0 += 0x9E3779B9u, key1 += 0xBB67AE85u;
  }
  return r;
}

// In [0, 1). Words are selected, as indexing an array by a variable would put it in local memory.
DEV float uniform_float(RandomBits r, int word) {
  const u32 bits = word & 2 ? (word & 1 ? r.w : r.z) : (word & 1 ? r.y : r.x);
  return float(bits >> 8) * 0x1p-24f;
}
DEV double uniform_double(RandomBits r, int pair) {
  return double(u64(pair ? r.w : r.y) << 21 | (pair ? r.z : r.x) >> 11) * 0x1p-53;
}

// Box and Muller: two uniform values give two normal ones.
template <class T> DEV T box_muller(T u, T v, bool is_second) {
  T sine, cosine;
  sincospi(2 * v, &sine, &cosine);
  return sqrt(-2 * log(1 - u)) * (is_second ? sine : cosine);
}
DEV float normal_float(RandomBits r, int word) {
  return box_muller(uniform_float(r, word & 2), uniform_float(r, word | 1), word & 1);
}
DEV double normal_double(RandomBits r, int pair) {
  return box_muller(uniform_double(r, 0), uniform_double(r, 1), pair);
}
