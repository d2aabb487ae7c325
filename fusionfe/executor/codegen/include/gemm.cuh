// Large products on sm_90. One thread copies the operands by TMA, and two warpgroups multiply them by wgmma.
#pragma once
#include "combine.cuh"
#include "hopper.cuh"

// Tiles are taken in bands of so many rows, down each column in turn, so that those in flight share operands in L2.
DEV int band_height(int tile, int rows, int columns, int band) { return min(band, rows - tile / (band * columns) * band); }
DEV int band_row(int tile, int rows, int columns, int band) {
  return tile / (band * columns) * band + tile % (band * columns) % band_height(tile, rows, columns, band);
}
DEV int band_column(int tile, int rows, int columns, int band) {
  return tile % (band * columns) / band_height(tile, rows, columns, band);
}

// An operand lies in slabs of 64x64, with rows of 128 bytes that run along the contraction, or ACROSS it.
// This describes the `part`th 16 of the contraction, from a slab on.
constexpr int SLAB_BYTES = 64 * 128;
template <bool ACROSS> DEV u64 descriptor(const char* slab, int part) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, TO_NEXT_8_ROWS = 8 * 128 / 16, TO_NEXT_SLAB = ACROSS ? SLAB_BYTES / 16 : 1;
  const u64 first = SWIZZLE_128 | TO_NEXT_8_ROWS << 32 | TO_NEXT_SLAB << 16 | (shared_address(slab) & 0x3ffff) >> 4;
  return first + part * (ACROSS ? 16 * 128 : 16 * 2) / 16;
}

// A block's shared memory: STAGES steps of 64 along the contraction for a tile of ROWS x COLUMNS, then 2 KB for
// each multiplying warp, then the barriers. The two warpgroups each take half of a tile's rows, or whole tiles
// IN_TURNS, so that the epilogue of one hides behind the products of the other. Steps count on from tile to tile.
template <int ROWS, int COLUMNS, int STAGES, int CLUSTER, bool IN_TURNS> struct Pipeline {
  enum : int { STAGE_BYTES = (ROWS + COLUMNS) * 128, SLABS = ROWS / (IN_TURNS ? 64 : 128), SUMS = SLABS * COLUMNS / 2 };

  // The swizzle goes by address, and repeats every 1024 bytes.
  static DEV char* start_of(void* arena) { return (char*)arena + (-shared_address(arena) & 1023); }
  static DEV char* stage(void* arena, u32 step) { return start_of(arena) + step % STAGES * STAGE_BYTES; }
  static DEV char* scratch(void* arena, int warp) { return start_of(arena) + STAGES * STAGE_BYTES + warp * 2048; }
  static DEV u64* full(void* arena, u32 step) { return (u64*)scratch(arena, 8) + step % STAGES; }
  static DEV u64* empty(void* arena, u32 step) { return full(arena, step) + STAGES; }
  static DEV u64* turn(void* arena, u32 tile) { return full(arena, 0) + 2 * STAGES + tile % 2; }

  static DEV void start(void* arena) {
    if (threadIdx.x < STAGES) {
      mbarrier_init(full(arena, threadIdx.x), 1);
      mbarrier_init(empty(arena, threadIdx.x), (IN_TURNS ? 4 : 8) * CLUSTER);
    }
    if (IN_TURNS && threadIdx.x < 2) mbarrier_init(turn(arena, threadIdx.x), 4);
    sync_warp();
    if constexpr (CLUSTER > 1) cluster_sync();
    else __syncthreads();
  }

  // A block must stay for as long as its peer may arrive at its barriers.
  static DEV void end() {
    if constexpr (CLUSTER > 1) sync_warp(), cluster_sync();
  }

  // For the copying thread.

  static DEV void acquire(void* arena, u32 step) {
    mbarrier_wait(empty(arena, step), step / STAGES % 2 ^ 1);
    mbarrier_arrive_expecting(full(arena, step), STAGE_BYTES);
  }
  template <int PEERS> static DEV void fetch(void* arena, u32 step, int slab, const TensorMap* map, int x, int y, int z) {
    copy_box<PEERS>(stage(arena, step) + slab * SLAB_BYTES, map, x, y, z, full(arena, step));
  }

  // For the multiplying warpgroups.

  static DEV void release(void* arena, u32 step) {
    const int lane = threadIdx.x % 32;
    if (lane >= CLUSTER) return;
    if constexpr (CLUSTER > 1) mbarrier_arrive_at_peer(empty(arena, step), lane);
    else mbarrier_arrive(empty(arena, step));
  }

  // Adds the block's `tile`th tile to the `sums`, from a slab of its rows on. Each slab has COLUMNS / 2 of them.
  template <bool IS_BF16, bool A_ACROSS, bool B_ACROSS>
  static DEV void multiply(void* arena, float* sums, u32 tile, u32 steps, int first_slab) {
    UNROLL for (int i = 0; i < SUMS; i++) pin(sums[i]);
    // A barrier tells only two phases apart, so a warpgroup may not wait for its steps while the other's last.
    if constexpr (IN_TURNS) mbarrier_wait(turn(arena, tile), (tile - 1) / 2 % 2);
    NO_UNROLL for (u32 k = 0; k < steps; k++) {
      const u32 step = tile * steps + k;
      const char *a = stage(arena, step) + first_slab * SLAB_BYTES, *b = stage(arena, step) + ROWS * 128;
      mbarrier_wait(full(arena, step), step / STAGES % 2);
      wgmma_fence();
      UNROLL for (int part = 0; part < 4; part++)
        UNROLL for (int slab = 0; slab < SLABS; slab++)
          wgmma<COLUMNS, IS_BF16, A_ACROSS, B_ACROSS>(sums + slab * COLUMNS / 2,
              descriptor<A_ACROSS>(a + slab * SLAB_BYTES, part), descriptor<B_ACROSS>(b, part));
      wgmma_commit();
      wgmma_wait<1>();
      if (k) release(arena, step - 1);
    }
    if (IN_TURNS && threadIdx.x % 32 == 0) mbarrier_arrive(turn(arena, tile + 1));
    wgmma_wait<0>();
    UNROLL for (int i = 0; i < SUMS; i++) pin(sums[i]);
    release(arena, (tile + 1) * steps - 1);
  }

  template <bool IS_BF16> static DEV void round_sums(int* pairs, const float* sums) {
    UNROLL for (int i = 0; i < SUMS / 2; i++)
      pairs[i] = IS_BF16 ? Format<bf16>::narrow(sums[2 * i], sums[2 * i + 1]) : Format<half>::narrow(sums[2 * i], sums[2 * i + 1]);
  }

  // Of a warp's `chunk`th 16x64 results, lane l gets the (l % 8)th vector of rows l / 8, l / 8 + 4 and so on.
  // The chunk need not be a constant, so one copy of the epilogue's code serves them all.
  template <class T> static DEV void exchange(void* arena, Vector<T, 8>* vectors, const int* pairs, int chunk) {
    char* own = scratch(arena, threadIdx.x / 32 - 4);
    const int lane = threadIdx.x % 32;
    const auto place = [own](int row, int vector) { return own + row * 128 + (vector ^ row % 8) * 16; };
    sync_warp();
    UNROLL for (int i = 0; i < SUMS / 32; i++)
      if (i == chunk) {
        UNROLL for (int j = 0; j < 4; j++) store_matrices(place(lane % 16, 2 * j + lane / 16), pairs + 16 * i + 4 * j);
      }
    sync_warp();
    UNROLL for (int i = 0; i < 4; i++) vectors[i] = shared_vector<8>((T*)place(4 * i + lane / 8, lane % 8));
  }
};

// Merges each of COUNT states over the lanes whose numbers differ in the bits from FIRST up to LANES.
template <int FIRST, int LANES, int COUNT, class S> DEV void merge_each(S* states) {
  UNROLL for (int i = 0; i < COUNT; i++) states[i] = merge_lanes<FIRST, LANES>(states[i]);
}
