// The inline PTX that only sm_90a has: TMA, mbarriers and wgmma. The emulator has a twin of this file too.
#pragma once
#include "primitives.cuh"

// A tensor of 16-bit elements in three dims, and the box that one copy takes of it. The host encodes it.
struct alignas(64) TensorMap { u64 opaque[16]; };

// For a value that a warp's lanes have in common. The compiler can then keep it in a uniform register.
DEV int warp_uniform(int value) { return shuffle(value, 0); }
DEV void sync_warp() { __syncwarp(); }

// A whole warpgroup gives registers back to its block, or waits for more, until each thread has COUNT.
template <int COUNT> DEV void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEV void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// An mbarrier in shared memory goes through phases. Each ends once it has had its arrivals and all bytes
// that were announced. Others may use it after a barrier of the block or the cluster.

DEV void mbarrier_init(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
               ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}
DEV void mbarrier_arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}
DEV void mbarrier_arrive_expecting(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}
DEV void mbarrier_arrive_at_peer(u64* barrier_here, int rank) {
  asm volatile("{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [there]; }"
               ::"r"(shared_address(barrier_here)), "r"(rank) : "memory");
}
// Returns once the present phase has another parity. So a new barrier lets those pass who wait for parity 1.
DEV void mbarrier_wait(u64* barrier, u32 parity) {
  for (u32 done = 0; !done;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Copies the box that starts at (x, y, z), with zeros for what lies outside the tensor, and counts its bytes at
// `barrier`. Its rows of 128 bytes are swizzled: piece p of row r, of 16 bytes, goes to place p ^ r % 8.
// With several PEERS, each block of the cluster gets it at the same address, and counts it at its own barrier.
template <int PEERS> DEV void copy_box(void* shared, const TensorMap* map, int x, int y, int z, u64* barrier) {
  if constexpr (PEERS == 1)
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                 ::"r"(shared_address(shared)), "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)) : "memory");
  else
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                 " [%0], [%1, {%2, %3, %4}], [%5], %6;"
                 ::"r"(shared_address(shared)), "l"(map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)),
                 "h"(u16((1 << PEERS) - 1)) : "memory");
}

// A warpgroup starts sums[64][N] += a[64][16] b[N][16]^T, for N of 128 or 256.
// The operands are descriptors of shared memory. One that is ACROSS has its 64 or N contiguous, not its 16.
// Warp w has rows 16w to 16w + 15. Lane l has four sums in each eight columns: columns 2 * (l % 4) and the next,
// of rows l / 4 and l / 4 + 8.

#define SUMS_8(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
                  "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define FIRST_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31" \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define SECOND_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define OPERANDS "l"(a), "l"(b), "n"(int(A_ACROSS)), "n"(int(B_ACROSS))
#define WGMMA(type)                                                                                    \
  if constexpr (N == 128)                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type " {" FIRST_64 "},"                \
                 " %64, %65, 1, 1, 1, %66, %67;" : SUMS_32(0), SUMS_32(32) : OPERANDS);                \
  else                                                                                                 \
    asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type " {" FIRST_64 SECOND_64 "},"      \
                 " %128, %129, 1, 1, 1, %130, %131;" : SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96) : OPERANDS);
template <int N, bool IS_BF16, bool A_ACROSS, bool B_ACROSS> DEV void wgmma(float* sums, u64 a, u64 b) {
  static_assert(N == 128 || N == 256, "other widths are not written out");
  if constexpr (IS_BF16) { WGMMA("bf16.bf16") }
  else { WGMMA("f16.f16") }
}
#undef SUMS_8
#undef SUMS_32
#undef FIRST_64
#undef SECOND_64
#undef OPERANDS
#undef WGMMA

// Comes between any other use of the sums and a wgmma.
DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
// Returns once no more than the warp's PENDING latest committed groups are in flight.
template <int PENDING> DEV void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }
// The compiler does not know that a fence or a wait concerns the sums. This keeps their other uses in place.
DEV void pin(float& sum) { asm volatile("" : "+f"(sum) :: "memory"); }

// A warp stores four matrices of 8x8 16-bit elements, laid out as sums are, with a word of each in `words`.
// Lane l gives the address of row l % 8 of matrix l / 8.
DEV void store_matrices(void* row, const int* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               ::"r"(shared_address(row)), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]) : "memory");
}
