// What the scheduler offers to a kernel. The two are built apart, so that a kernel compiles quickly.
#pragma once

struct Index { unsigned x, y, z; };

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
};

// Runs one thread of a kernel.
using Entry = void (*)(Machine* machine, void** arguments);
