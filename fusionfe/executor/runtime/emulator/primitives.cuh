// The host twin of include/primitives.cuh, which says what each function does, and CUDA's own built-in names.
#pragma once

#define DEV inline
#define UNROLL
#define UNROLL_SOME
#define NO_UNROLL
#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define memcpy __builtin_memcpy

#include "host_math.h"
#include "machine.h"
#include "types.cuh"

namespace emulator { static Machine* machine; }

#define threadIdx (emulator::machine->thread)
#define blockIdx (emulator::machine->block)
#define blockDim (emulator::machine->block_size)
#define gridDim (emulator::machine->grid_size)
DEV void __syncthreads() { emulator::machine->sync_block(); }

DEV u64 mul_wide(u32 a, u32 b) { return u64(a) * b; }
DEV u32 mul_high(u32 a, u32 b) { return u32(mul_wide(a, b) >> 32); }
DEV u64 mul_high(u64 a, u64 b) { return u64((unsigned __int128)a * b >> 64); }
DEV u32 and_xor(u32 x, u32 mask, u32 bits) { return (x & mask) ^ bits; }
DEV u32 funnel_shift_right(u32 lo, u32 hi, u32 bits) { return u32((u64(hi) << 32 | lo) >> bits % 32); }

// The instructions count -0 as less than +0.
DEV float max_nan(float a, float b) { return a != a || b != b ? NAN_F : a > b || (a == b && signbit(b)) ? a : b; }
DEV float min_nan(float a, float b) { return -max_nan(-a, -b); }
DEV float limit_magnitude(float x, float limit) { return fmaxf(fminf(x, limit), -limit); }

namespace emulator { DEV float flush(float x) { return fabsf(x) < 0x1p-126f ? x * 0 : x; } }
DEV float exp2_approx(float x) { return emulator::flush(exp2f(x)); }
DEV float rcp_approx(float x) { return emulator::flush(1 / emulator::flush(x)); }
DEV float divide_approx(float a, float b) { return a / b; }

DEV u32 shuffle(u32 value, int lane) { return emulator::machine->shuffle(value, lane & 31); }
DEV u32 shuffle_xor(u32 value, int mask) { return shuffle(value, threadIdx.x ^ mask); }

// Threads run ahead of each other here, so in a branch each is alone.
DEV u32 lanes_present() { return 1u << threadIdx.x % 32; }
DEV bool any_among(u32, bool holds) { return holds; }
DEV u32 equals_among(u32 lanes, u64) { return lanes; }
DEV u32 shuffle_among(u32, u32 value, int) { return value; }
DEV int lowest_bit(u32 bits) { return __builtin_ffs(bits) - 1; }

DEV char* shared_memory() { return emulator::machine->shared; }

template <int BYTES, Hint = CACHED> DEV Bits<BYTES> load_bits(const void* p) {
  emulator::machine->check_load(p, BYTES);
  return *static_cast<const Bits<BYTES>*>(p);
}
template <int BYTES, Hint = CACHED> DEV void store_bits(void* p, Bits<BYTES> v) {
  emulator::machine->check_store(p, BYTES);
  *static_cast<Bits<BYTES>*>(p) = v;
}

template <int BYTES> DEV void copy_async(void* shared, const void* global) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "an asynchronous copy moves 4, 8 or 16 bytes");
  emulator::machine->copy_async(shared, global, BYTES);
}
DEV void commit_copies() { emulator::machine->commit_copies(); }
template <int PENDING> DEV void wait_copies() { emulator::machine->wait_copies(PENDING); }

DEV void cluster_arrive() { emulator::machine->cluster_arrive(); }
DEV void cluster_wait() { emulator::machine->cluster_wait(); }
DEV void cluster_sync() { cluster_arrive(); cluster_wait(); }
DEV void store_to_peer(u32* shared_here, int rank, u32 value) {
  emulator::machine->store_to_peer(shared_here, rank, value);
}

DEV u32 atomic_add(u32* p, u32 value) {
  const u32 old = load_bits<4>(p);
  store_bits<4>(p, old + value);
  emulator::machine->after_atomic();
  return old;
}
DEV u32 atomic_wrapping_increment(u32* p, u32 limit) {
  const u32 old = load_bits<4>(p);
  return atomic_add(p, old >= limit ? -old : 1);
}
DEV u32 load_acquire(const u32* p) {
  emulator::machine->spin();
  return load_bits<4>(p);
}

DEV u64 load_relaxed(const u64* p) {
  emulator::machine->spin();
  return bit_cast<u64>(load_bits<8>(p));
}
DEV void store_relaxed(u64* p, u64 value) {
  store_bits<8>(p, bit_cast<Bits<8>>(value));
  emulator::machine->after_atomic();
}
namespace emulator {
template <class T, class F> DEV T modify(T* p, F change) {
  const T old = bit_cast<T>(load_bits<sizeof(T)>(p));
  store_bits<sizeof(T)>(p, bit_cast<Bits<sizeof(T)>>(T(change(old))));
  return old;
}
}  // namespace emulator
template <class T> DEV T compare_and_swap(T* p, T expected, T wanted) {
  return emulator::modify(p, [=](T old) { return old == expected ? wanted : old; });
}
template <class T> DEV void reduce_max(T* p, T value) { emulator::modify(p, [=](T old) { return old < value ? value : old; }); }
template <class T> DEV void reduce_min(T* p, T value) { emulator::modify(p, [=](T old) { return old < value ? old : value; }); }
template <class T> DEV void reduce_add(T* p, T value) { emulator::modify(p, [=](T old) { return old + value; }); }
DEV void reduce_add_4(float* p, const float* x) {
  emulator::machine->check_store(p, 16);
  for (int k = 0; k < 4; k++) reduce_add(p + k, x[k]);
}

DEV void prefetch(const void*, int = 0) {}
DEV void launch_next() {}
DEV void await_earlier() { emulator::machine->await_earlier(); }

namespace emulator {
template <bool IS_BF16> DEV float widen(u32 word, int i) {
  const u32 bits = word >> 16 * i & 0xffff, moved = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
  if (IS_BF16) return bit_cast<float>(bits << 16);
  return (bits & 0x7c00) == 0x7c00 ? bit_cast<float>(moved | 0x7f800000) : bit_cast<float>(moved) * 0x1p112f;
}
}  // namespace emulator
template <bool IS_BF16> DEV void mma_16x8x16(float* sums, const u32 (&a)[4], const u32 (&b)[2]) {
  const int group = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
  double added[4] = {};
  for (int part = 0; part < 8; part++) {  // of two along the contraction
    const int word = part / 4, lane = part % 4;
    const u32 rows[2] = {shuffle(a[2 * word], 4 * group + lane), shuffle(a[2 * word + 1], 4 * group + lane)};
    const u32 columns[2] = {shuffle(b[word], 8 * quad + lane), shuffle(b[word], 8 * quad + 4 + lane)};
    for (int n = 0; n < 8; n++)
      added[n / 2] += double(emulator::widen<IS_BF16>(rows[n / 4], n % 2)) * emulator::widen<IS_BF16>(columns[n / 2 % 2], n % 2);
  }
  for (int n = 0; n < 4; n++) sums[n] = float(sums[n] + added[n]);
}

template <int EXPONENT, int MANTISSA, u32 LIMIT> DEV u32 narrow_bits(float x);  // in vector.cuh
template <bool IS_BF16> DEV u32 fma_words(u32 a, u32 b, u32 c) {
  u32 result = 0;
  for (int i = 0; i < 2; i++) {
    const float x = emulator::widen<IS_BF16>(a, i) * emulator::widen<IS_BF16>(b, i) + emulator::widen<IS_BF16>(c, i);
    result |= (IS_BF16 ? narrow_bits<8, 7, 0x7f80>(x) : narrow_bits<5, 10, 0x7c00>(x)) << 16 * i;
  }
  return result;
}

DEV void opaque(u32&) {}
