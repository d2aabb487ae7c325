// What the scheduler offers to a kernel. The two are built apart, so that a kernel compiles quickly.
#pragma once

struct Index { unsigned x, y, z; };

// The same fields are in runtime.py. A box has `rows` of 64 elements.
struct TensorMap {
  const char* first;
  unsigned long long sizes[3], strides[2];  // Strides are in bytes.
  int rows;
};
struct Wgmma {
  float* sums;
  int columns;
  unsigned long long descriptors[2];
  bool is_across[2], is_bf16;
};
constexpr int OWN_BLOCK = -1;             // As a rank in the cluster.
constexpr unsigned ARENA_ADDRESS = 1040;  // In shared memory. It is no more aligned than is promised.

struct Hopper {
  void (*init)(void* barrier, int arrivals);
  void (*arrive)(void* barrier_here, int rank, int bytes);
  void (*wait)(void* barrier, unsigned parity);
  void (*copy_box)(void* shared_here, int rank, const TensorMap* map, int x, int y, int z, void* barrier_here);
  void (*multiply)(const Wgmma& product);
  void (*fence)();
  void (*commit)();
  void (*wait_products)(int pending_groups);
};

struct Machine {
  // Those of the running thread.
  Index thread, block, block_size, grid_size;
  char* shared;

  // Each of these may run other threads before it returns, or end the launch with an error.
  void (*check_load)(const void* global, int bytes);
  void (*check_store)(const void* global, int bytes);
  unsigned (*shuffle)(unsigned value, int lane);
  void (*sync_block)();
  void (*cluster_arrive)();
  void (*cluster_wait)();
  void (*store_to_peer)(unsigned* shared_here, int rank, unsigned value);
  void (*copy_async)(void* shared, const void* global, int bytes);
  void (*commit_copies)();
  void (*wait_copies)(int pending_groups);
  void (*after_atomic)();
  void (*spin)();
  void (*await_earlier)();
  const Hopper* hopper;
};

// Runs one thread of a kernel.
using Entry = void (*)(Machine* machine, void** arguments);
