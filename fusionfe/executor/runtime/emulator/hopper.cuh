// The host twin of include/hopper.cuh, which says what each function does. The work is done in hopper.h.
#pragma once
#include "primitives.cuh"

#define __grid_constant__

DEV u32 shared_address(const void* shared) { return u32((const char*)shared - shared_memory()) + ARENA_ADDRESS; }

DEV int warp_uniform(int value) { return value; }
DEV void sync_warp() { shuffle(0, 0); }

template <int> DEV void shrink_registers() { sync_warp(); }
template <int> DEV void grow_registers() { sync_warp(); }

DEV void mbarrier_init(u64* barrier, int arrivals) { emulator::machine->hopper->init(barrier, arrivals); }
DEV void mbarrier_arrive_expecting(u64* barrier, int bytes) { emulator::machine->hopper->arrive(barrier, OWN_BLOCK, bytes); }
DEV void mbarrier_arrive(u64* barrier) { mbarrier_arrive_expecting(barrier, 0); }
DEV void mbarrier_arrive_at_peer(u64* barrier_here, int rank) { emulator::machine->hopper->arrive(barrier_here, rank, 0); }
DEV void mbarrier_wait(u64* barrier, u32 parity) { emulator::machine->hopper->wait(barrier, parity); }

template <int PEERS> DEV void copy_box(void* shared, const TensorMap* map, int x, int y, int z, u64* barrier) {
  for (int rank = 0; rank < PEERS; rank++)
    emulator::machine->hopper->copy_box(shared, PEERS == 1 ? OWN_BLOCK : rank, map, x, y, z, barrier);
}

template <int N, bool IS_BF16, bool A_ACROSS, bool B_ACROSS> DEV void wgmma(float* sums, u64 a, u64 b) {
  emulator::machine->hopper->multiply({sums, N, {a, b}, {A_ACROSS, B_ACROSS}, IS_BF16});
}
DEV void wgmma_fence() { sync_warp(), emulator::machine->hopper->fence(); }
DEV void wgmma_commit() { emulator::machine->hopper->commit(); }
template <int PENDING> DEV void wgmma_wait() { emulator::machine->hopper->wait_products(PENDING), sync_warp(); }
DEV void pin(float&) {}

DEV void store_matrices(void* row, const int* words) {
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; i++) {
    Words<4>& theirs = *(Words<4>*)(shared_memory() + shuffle((char*)row - shared_memory(), 8 * i + lane / 4));
    theirs.w[lane % 4] = words[i];
  }
}
