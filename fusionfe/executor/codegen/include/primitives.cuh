// All inline PTX. The emulator builds kernels against a host twin of this file, which has the same name.
#pragma once

#define DEV __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define UNROLL_SOME _Pragma("unroll 4")
#define NO_UNROLL _Pragma("unroll 1")

#include "types.cuh"

// Arithmetic. The compiler itself declares min, max and the math library.

DEV u64 mul_wide(u32 a, u32 b) { u64 r; asm("mul.wide.u32 %0, %1, %2;" : "=l"(r) : "r"(a), "r"(b)); return r; }
DEV u32 mul_high(u32 a, u32 b) { return __umulhi(a, b); }
DEV u64 mul_high(u64 a, u64 b) { return __umul64hi(a, b); }
// (x & mask) ^ bits. Given two constants, the compiler would make two instructions of it.
DEV u32 and_xor(u32 x, u32 mask, u32 bits) { asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(x) : "r"(mask), "r"(bits)); return x; }
// The low word of hi:lo >> bits % 32.
DEV u32 funnel_shift_right(u32 lo, u32 hi, u32 bits) { return __funnelshift_r(lo, hi, bits); }

#if __CUDA_ARCH__ >= 800
DEV float max_nan(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
DEV float min_nan(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#else
DEV float max_nan(float a, float b) { return a != a || b != b ? NAN_F : fmaxf(a, b); }
DEV float min_nan(float a, float b) { return a != a || b != b ? NAN_F : fminf(a, b); }
#endif

// x, unless its magnitude is above the limit or it is NaN. Then the limit, with some sign.
#if __CUDA_ARCH__ >= 860
DEV float limit_magnitude(float x, float limit) { asm("min.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(limit)); return x; }
#else
DEV float limit_magnitude(float x, float limit) { return fmaxf(fminf(x, limit), -limit); }
#endif

// These two flush subnormal arguments and results to zero.
DEV float exp2_approx(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEV float rcp_approx(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
// Within 2 ulp over the whole range.
DEV float divide_approx(float a, float b) { asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }

// Conversions. vector.cuh does them in software where the instruction is missing, as it is in the emulator.

DEV float cvt_from_half(u16 x) { float r; asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"(x)); return r; }
#if __CUDA_ARCH__ >= 800
DEV u32 cvt_half_pair(float lo, float hi) {
  u32 r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV u32 cvt_bf16_pair(float lo, float hi) {
  u32 r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(hi), "f"(lo));
  return r;
}
#endif
#if __CUDA_ARCH__ >= 890
DEV u16 cvt_e4m3_pair(float lo, float hi) {
  u16 r;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV u16 cvt_e5m2_pair(float lo, float hi) {
  u16 r;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(r) : "f"(hi), "f"(lo));
  return r;
}
DEV u32 cvt_halves_from_e4m3(u16 pair) { u32 r; asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(r) : "h"(pair)); return r; }
#endif
// These are not part of a plain sm_100 or sm_120, only of their targets with an `a`.
#if defined(__CUDA_ARCH_FEAT_SM100_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL) || __CUDA_ARCH_SPECIFIC__ >= 1000
#define HAS_FP4
DEV u8 cvt_e2m1_pair(float lo, float hi) {
  u16 r;
  asm("{ .reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, %1, %2; mov.b16 %0, {pair, 0}; }" : "=h"(r) : "f"(hi), "f"(lo));
  return u8(r);
}
DEV u32 cvt_halves_from_e2m1(u16 pair) {
  u32 r;
  asm("{ .reg .b8 low, high; mov.b16 {low, high}, %1; cvt.rn.f16x2.e2m1x2 %0, low; }" : "=r"(r) : "h"(pair));
  return r;
}
#endif

// Warps. Every lane must take part.

DEV u32 shuffle_xor(u32 value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
DEV u32 shuffle(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }

// For the lanes that happen to be together in a branch, which may be any that include the caller.

DEV u32 lanes_present() { return __activemask(); }
DEV bool any_among(u32 lanes, bool holds) { return __any_sync(lanes, holds); }
DEV u32 equals_among(u32 lanes, u64 value) { return __match_any_sync(lanes, value); }
// What an absent lane gives is undefined.
DEV u32 shuffle_among(u32 lanes, u32 value, int lane) { return __shfl_sync(lanes, value, lane); }
DEV int lowest_bit(u32 bits) { return __ffs(bits) - 1; }

// Shared memory.

extern __shared__ __align__(16) char shared_arena[];
DEV char* shared_memory() { return shared_arena; }
DEV u32 shared_address(const void* shared) { return u32(__cvta_generic_to_shared(shared)); }

// Global memory. Hinted accesses are volatile and clobber memory, so that the front end neither speculates
// them nor moves them across a store. ptxas sees ordinary loads, and overlaps those with no store between.

#define LOAD_AS(op)                                                                                           \
  if constexpr (BYTES == 16)                                                                                  \
    asm volatile(op ".v4.u32 {%0, %1, %2, %3}, [%4];"                                                         \
                 : "=r"(r.w[0]), "=r"(r.w[1]), "=r"(r.w[2]), "=r"(r.w[3]) : "l"(p) : "memory");               \
  else if constexpr (BYTES == 8)                                                                              \
    asm volatile(op ".v2.u32 {%0, %1}, [%2];" : "=r"(r.w[0]), "=r"(r.w[1]) : "l"(p) : "memory");              \
  else if constexpr (BYTES == 4) asm volatile(op ".u32 %0, [%1];" : "=r"(r) : "l"(p) : "memory");             \
  else if constexpr (BYTES == 2) asm volatile(op ".u16 %0, [%1];" : "=h"(r) : "l"(p) : "memory");             \
  else { u16 byte; asm volatile(op ".u8 %0, [%1];" : "=h"(byte) : "l"(p) : "memory"); r = u8(byte); }

template <int BYTES, Hint HINT = CACHED> DEV Bits<BYTES> load_bits(const void* p) {
  Bits<BYTES> r;
  if constexpr (HINT != COHERENT) r = *static_cast<const Bits<BYTES>*>(p);
  else { LOAD_AS("ld.global.cg") }
  return r;
}
#undef LOAD_AS

template <int BYTES, Hint HINT = CACHED> DEV void store_bits(void* p, Bits<BYTES> v) {
  if constexpr (HINT != LAST_USE) *static_cast<Bits<BYTES>*>(p) = v;
  else if constexpr (BYTES == 16)
    asm volatile("st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};"
                 ::"l"(p), "r"(v.w[0]), "r"(v.w[1]), "r"(v.w[2]), "r"(v.w[3]) : "memory");
  else if constexpr (BYTES == 8)
    asm volatile("st.global.cs.v2.u32 [%0], {%1, %2};" ::"l"(p), "r"(v.w[0]), "r"(v.w[1]) : "memory");
  else if constexpr (BYTES == 4) asm volatile("st.global.cs.u32 [%0], %1;" ::"l"(p), "r"(v) : "memory");
  else if constexpr (BYTES == 2) asm volatile("st.global.cs.u16 [%0], %1;" ::"l"(p), "h"(v) : "memory");
  else asm volatile("st.global.cs.u8 [%0], %1;" ::"l"(p), "h"(u16(v)) : "memory");
}

// Copies of 4, 8 or 16 bytes from global to shared memory. A thread waits for its own copies only.

#if __CUDA_ARCH__ >= 800
// There is no eviction hint here: given one, ptxas 13.0 sometimes emits an illegal instruction.
template <int BYTES> DEV void copy_async(void* shared, const void* global) {
  const u32 to = shared_address(shared);
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(BYTES) : "memory");
}
DEV void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Returns once no more than the PENDING latest committed groups are in flight.
template <int PENDING> DEV void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
#else
template <int BYTES> DEV void copy_async(void* shared, const void* global) {
  *static_cast<Bits<BYTES>*>(shared) = load_bits<BYTES>(global);
}
DEV void commit_copies() {}
template <int PENDING> DEV void wait_copies() {}
#endif

// Clusters. Whole warps arrive and wait together, and each arrival needs its wait before the next.
// A block may store to a peer once a barrier has shown that the peer started, and until the peer exits.

#if __CUDA_ARCH__ >= 900
DEV void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
DEV void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
DEV void cluster_sync() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }
DEV void store_to_peer(u32* shared_here, int rank, u32 value) {
  u32 there;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(shared_address(shared_here)), "r"(rank));
  asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(there), "r"(value) : "memory");
}
#else
// Declared so that templates which name them parse. A call does not link.
__device__ void cluster_arrive();
__device__ void cluster_wait();
__device__ void cluster_sync();
__device__ void store_to_peer(u32* shared_here, int rank, u32 value);
#endif

// Ordering between blocks. The atomics return the old value.

DEV u32 atomic_add(u32* p, u32 value) {
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %0;" : "+r"(value) : "l"(p) : "memory");
  return value;
}
// Stores old >= limit ? 0 : old + 1.
DEV u32 atomic_wrapping_increment(u32* p, u32 limit) {
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %0;" : "+r"(limit) : "l"(p) : "memory");
  return limit;
}
DEV u32 load_acquire(const u32* p) {
  u32 r;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(r) : "l"(p) : "memory");
  return r;
}

// Accesses that order nothing else, but that other blocks see whole.

DEV u64 load_relaxed(const u64* p) {
  u64 r;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(r) : "l"(p) : "memory");
  return r;
}
DEV void store_relaxed(u64* p, u64 value) { asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(p), "l"(value) : "memory"); }
template <class T> DEV T compare_and_swap(T* p, T expected, T wanted) { return atomicCAS(p, expected, wanted); }
template <class T> DEV void reduce_max(T* p, T value) { atomicMax(p, value); }
template <class T> DEV void reduce_min(T* p, T value) { atomicMin(p, value); }
// That of floats flushes subnormal numbers to zero, as it does in ATen's kernels.
template <class T> DEV void reduce_add(T* p, T value) { atomicAdd(p, value); }
DEV void reduce_add(i64* p, i64 value) { atomicAdd((u64*)p, u64(value)); }
DEV void reduce_add_4(float* p, const float* x) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(p), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
#else
  UNROLL for (int k = 0; k < 4; k++) atomicAdd(p + k, x[k]);
#endif
}

DEV void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }
#if __CUDA_ARCH__ >= 900
// Both are multiples of 16.
DEV void prefetch(const void* global, int bytes) { asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes)); }
#endif

// Dependent launches. The next kernel of the stream may start once all blocks of this one have said so.

#if __CUDA_ARCH__ >= 900
DEV void launch_next() { asm volatile("griddepcontrol.launch_dependents;"); }
// Returns once the kernels ahead in the stream have ended, and their writes can be seen.
DEV void await_earlier() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#endif

// Tensor cores, from sm_80 on: sums[16][8] += a[16][16] b[16][8], in float16 or bfloat16. Every lane must take part.
// Lane l has rows l / 4 and l / 4 + 8 of `a` and of the sums, column l / 4 of `b`, and columns 2 * (l % 4) and the
// next of the sums. Along the contraction it has those two and, in the later words, the two that are 8 further.

#define MMA(type)                                                                                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                                                  \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                                               \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                    \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
template <bool IS_BF16> DEV void mma_16x8x16(float* sums, const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (IS_BF16) MMA("bf16");
  else MMA("f16");
}
#undef MMA

// a * b + c for each of the two 16-bit floats in a word, rounded once. From sm_80 on.
template <bool IS_BF16> DEV u32 fma_words(u32 a, u32 b, u32 c) {
  if constexpr (IS_BF16) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Hides a value from the optimiser, at no cost.
DEV void opaque(u32& x) { asm volatile("" : "+r"(x)); }
