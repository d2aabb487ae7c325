// Runs a grid on the host, each CUDA thread as a fiber.
//
// The order is meant to expose missing synchronisation. A block is picked at random and runs until it must
// wait for another; within it a warp does the same, and within that a thread. One launch runs at a time.
#include <pthread.h>
#include <signal.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <map>
#include <utility>
#include <vector>

#include "fiber.h"
#include "machine.h"
#include "memory.h"

// The same fields are in runtime.py.
struct Launch {
  Entry entry;
  void** arguments;
  const Buffer* buffers;
  int buffer_count, blocks, threads, shared_bytes, cluster, cooperative, is_dependent;
  uint64_t seed;
  char error[512];
};

namespace {

// STACK_BYTES is a macro. The excess puts the tops of the stacks in different cache sets.
constexpr size_t STACK_STRIDE = STACK_BYTES + 320;
constexpr size_t STACKS_KEPT = 16384;
// So many times, every spinning thread looks again at memory that nobody has changed, before it is a deadlock.
constexpr int IDLE_ROUNDS = 1000;

struct Copy { void* to; const void* from; int bytes, group; };

struct Thread {
  Fiber fiber;
  int shuffles;                 // So far; and so on below.
  int arrivals, waits;          // At the cluster's barrier.
  int groups;                   // Of copies.
  std::vector<Copy> in_flight;
  bool has_awaited;  // The earlier launches.
};

// Sets of lanes, a bit each.
struct Warp {
  uint32_t alive, ready, at_shuffle, at_block_barrier, at_cluster_barrier, spinning;
  uint32_t values[2][32];  // Two, since a lane may reach its next shuffle before another has read this one.
};

struct Block;
struct Cluster {
  Block* blocks;
  int alive, awaited, phases;  // Threads; those of them yet to arrive; completed barriers.
};

struct Block {
  int index, alive, at_barrier;
  uint32_t ready_warps;
  bool listed_ready, listed_spinning;
  Cluster* cluster;
  Thread* threads;
  Warp warps[32];
  SharedMemory shared;
};

Launch* launch;
Machine machine;
GlobalMemory global;
Mapping stacks;
Fiber scheduler;
pthread_t host_thread;
uint64_t random_state;
std::vector<Block*> ready_blocks, spinning_blocks;
bool progressed, preempted;

Block* block;    // The running ones;
Thread* thread;  // null while the scheduler runs.

uint32_t random_below(uint32_t limit) {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return (random_state >> 32) * limit >> 32;
}

int random_bit(uint32_t set) {
  const int turn = random_below(32);
  return (__builtin_ctzll((uint64_t(set) << 32 | set) >> turn) + turn) % 32;
}

int warps_per_block() { return launch->threads / 32; }
Warp& this_warp() { return block->warps[machine.thread.x / 32]; }

// Waiting and waking.

using Waiting = uint32_t Warp::*;

void wake(Block& b, int w, Waiting where) {
  Warp& warp = b.warps[w];
  if (!(warp.*where)) return;
  warp.ready |= std::exchange(warp.*where, 0);
  b.ready_warps |= 1u << w;
  if (!std::exchange(b.listed_ready, true)) ready_blocks.push_back(&b);
}

void wake(Block& b, Waiting where) {
  for (int w = 0; w < warps_per_block(); w++) wake(b, w, where);
}

void join(Waiting where) { this_warp().*where |= 1u << machine.thread.x % 32; }
void suspend() { thread->fiber.switch_to(scheduler); }

// These three open their barrier if nobody is missing. Threads that have exited never are.
void release_shuffle() {
  if (this_warp().at_shuffle == this_warp().alive) wake(*block, machine.thread.x / 32, &Warp::at_shuffle);
}

void release_block() {
  if (block->at_barrier < block->alive) return;
  block->at_barrier = 0;
  wake(*block, &Warp::at_block_barrier);
}

void release_cluster() {
  Cluster& cluster = *block->cluster;
  if (cluster.awaited) return;
  cluster.awaited = cluster.alive;
  cluster.phases++;
  for (int rank = 0; rank < launch->cluster; rank++) wake(cluster.blocks[rank], &Warp::at_cluster_barrier);
  preempted = random_below(2);
}

void wake_spinners() {
  for (Block* b : spinning_blocks) {
    b->listed_spinning = false;
    wake(*b, &Warp::spinning);
  }
  spinning_blocks.clear();
}

// What kernels call.

void await_earlier() { thread->has_awaited = true; }

// A thread that ends early would let the next launch pass the earlier ones too.
void check_awaited(const char* deed) {
  if (launch->is_dependent && !thread->has_awaited) fail("%s before earlier launches are sure to have ended", deed);
}

void check_load(const void* p, int bytes) {
  check_awaited("a load");
  global.check_load(static_cast<const char*>(p), bytes);
}

void check_store(const void* p, int bytes) {
  check_awaited("a store");
  global.check_store(static_cast<const char*>(p), bytes);
  progressed = true;
}

unsigned shuffle(unsigned value, int lane) {
  Warp& warp = this_warp();
  const int round = thread->shuffles++;
  uint32_t* values = warp.values[round % 2];
  values[machine.thread.x % 32] = value;
  join(&Warp::at_shuffle);
  release_shuffle();
  suspend();
  const bool took_part = block->threads[machine.thread.x / 32 * 32 + lane].shuffles > round;
  return took_part ? values[lane] : POISON * 0x10001u;
}

void sync_block() {
  block->at_barrier++;
  join(&Warp::at_block_barrier);
  release_block();
  suspend();
}

void cluster_arrive() {
  if (thread->arrivals++ != thread->waits) fail("two arrivals at the cluster's barrier with no wait between");
  block->cluster->awaited--;
  release_cluster();
}

void cluster_wait() {
  if (++thread->waits != thread->arrivals) fail("a wait at the cluster's barrier with no arrival");
  if (block->cluster->phases >= thread->waits) return;
  join(&Warp::at_cluster_barrier);
  suspend();
}

Block& peer_at(int rank, const char* deed) {
  if (rank < 0 || rank >= launch->cluster) fail("%s peer %d of a cluster of %d", deed, rank, launch->cluster);
  Block& peer = block->cluster->blocks[rank];
  if (&peer != block && !thread->waits) fail("%s peer %d before a barrier has shown that it has started", deed, rank);
  if (!peer.alive) fail("%s peer %d, which has exited", deed, rank);
  return peer;
}

void store_to_peer(unsigned* here, int rank, unsigned value) {
  block->shared.check(here, 4);
  Block& peer = peer_at(rank, "store to");
  memcpy(peer.shared.begin + (reinterpret_cast<char*>(here) - block->shared.begin), &value, 4);
}

// On a GPU the copy happens at some time before the wait. Here the old value goes at once, and the new
// one is read and written last, which is the worst of both.
void copy_async(void* shared, const void* from, int bytes) {
  block->shared.check(shared, bytes);
  check_load(from, bytes);
  poison(static_cast<char*>(shared), bytes);
  thread->in_flight.push_back({shared, from, bytes, thread->groups});
}

void commit_copies() { thread->groups++; }

void wait_copies(int pending_groups) {
  std::vector<Copy>& copies = thread->in_flight;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < thread->groups - pending_groups; ++copy)
    memcpy(copy->to, copy->from, copy->bytes);
  copies.erase(copies.begin(), copy);
}

// Gives those who waited for this atomic a chance to get ahead of the rest of its block.
void after_atomic() {
  wake_spinners();
  preempted = random_below(2);
  join(&Warp::ready);
  suspend();
}

void spin() {
  if (!std::exchange(block->listed_spinning, true)) spinning_blocks.push_back(block);
  join(&Warp::spinning);
  suspend();
}

#include "hopper.h"

// The scheduler.

void thread_body() {
  launch->entry(&machine, launch->arguments);
  check_awaited("an exit");
  progressed = true;
  this_warp().alive &= ~(1u << machine.thread.x % 32);
  release_shuffle();
  block->alive--;
  release_block();
  Cluster& cluster = *block->cluster;
  cluster.alive--;
  if (thread->arrivals <= cluster.phases) {
    cluster.awaited--;
    release_cluster();
  }
  suspend();
}

void start(Block& b, int index, char* stack) {
  b.index = index, b.alive = launch->threads, b.at_barrier = 0;
  b.shared.reset();
  for (int t = 0; t < launch->threads; t++) {
    Thread& fresh = b.threads[t];
    fresh.shuffles = fresh.arrivals = fresh.waits = fresh.groups = 0;
    fresh.in_flight.clear();
    fresh.fiber.prepare(stack + t * STACK_STRIDE, STACK_STRIDE, thread_body);
  }
  for (int w = 0; w < warps_per_block(); w++) b.warps[w].alive = b.warps[w].ready = ~0u;
  b.ready_warps = ~0u >> (32 - warps_per_block());
  b.listed_ready = true;
  ready_blocks.push_back(&b);
}

void run_block() {
  machine.block.x = block->index;
  machine.shared = block->shared.begin;
  preempted = false;
  while (block->ready_warps && !preempted) {
    const int w = random_bit(block->ready_warps);
    Warp& warp = block->warps[w];
    while (warp.ready && !preempted) {
      const int lane = random_bit(warp.ready);
      warp.ready &= ~(1u << lane);
      machine.thread.x = 32 * w + lane;
      thread = &block->threads[machine.thread.x];
      scheduler.switch_to(thread->fiber);
      thread = nullptr;
    }
    if (!warp.ready) block->ready_warps &= ~(1u << w);
  }
}

// Runs the started blocks until none can go on.
void run_started() {
  for (int idle = 0; idle < IDLE_ROUNDS && !ready_blocks.empty(); idle = progressed ? 0 : idle + 1) {
    progressed = false;
    while (!ready_blocks.empty()) {
      const size_t pick = random_below(ready_blocks.size());
      block = ready_blocks[pick];
      run_block();
      if (*launch->error) return;
      if (block->ready_warps) continue;
      block->listed_ready = false;
      ready_blocks[pick] = ready_blocks.back();
      ready_blocks.pop_back();
    }
    wake_spinners();
  }
}

template <class... Values> bool report(const char* format, Values... values) {
  snprintf(launch->error, sizeof launch->error, format, values...);
  return false;
}

bool finished(const Block& b) {
  if (!b.alive) return true;
  auto count = [&](Waiting where) {
    int lanes = 0;
    for (int w = 0; w < warps_per_block(); w++) lanes += __builtin_popcount(b.warps[w].*where);
    return lanes;
  };
  return report("deadlock in block %d: %d threads wait at a shuffle, %d at __syncthreads, %d at the cluster's "
                "barrier, and %d spin", b.index, count(&Warp::at_shuffle), count(&Warp::at_block_barrier),
                count(&Warp::at_cluster_barrier), count(&Warp::ready));
}

bool run_grid() {
  // The blocks that run together: all of a cooperative grid, otherwise one cluster.
  const int together = launch->cooperative ? launch->blocks : launch->cluster, size = launch->cluster;
  std::vector<Thread> threads(size_t(together) * launch->threads);
  std::vector<Block> blocks(together);
  std::vector<Cluster> clusters(together / size);
  const size_t stack_bytes = threads.size() * STACK_STRIDE;
  if (stacks.size < stack_bytes && !stacks.reserve(stack_bytes, PROT_READ | PROT_WRITE))
    return report("no memory for the stacks of %zu threads", threads.size());
  for (int b = 0; b < together; b++) {
    blocks[b].threads = &threads[size_t(b) * launch->threads];
    blocks[b].cluster = &clusters[b / size];
    if (!blocks[b].shared.allocate(launch->shared_bytes)) return report("no memory for %d blocks", together);
  }

  std::vector<int> order(launch->blocks / together);
  for (size_t i = 0; i < order.size(); i++) {
    order[i] = i;
    std::swap(order[i], order[random_below(i + 1)]);
  }
  for (int batch : order) {
    for (size_t c = 0; c < clusters.size(); c++)
      clusters[c] = {&blocks[c * size], size * launch->threads, size * launch->threads, 0};
    for (int b = 0; b < together; b++)
      start(blocks[b], batch * together + b, stacks.begin + b * STACK_STRIDE * launch->threads);
    run_started();
    if (*launch->error) return false;
    for (const Block& b : blocks)
      if (!finished(b)) return false;
    if (!hopper::copies.empty()) return report("a block ended with a box on its way");
  }
  for (const Block& b : blocks)
    if (const char* p = b.shared.damage())
      return report("shared memory overrun at byte %td of %d", p - b.shared.begin, launch->shared_bytes);
  return true;
}

// Faults of the host's processor while a kernel runs become errors too.

constexpr int FAULTS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP};
struct sigaction earlier_actions[NSIG];

void on_fault(int signal, siginfo_t* info, void*) {
  if (!thread || !pthread_equal(pthread_self(), host_thread)) {
    sigaction(signal, &earlier_actions[signal], nullptr);  // It is not ours.
    raise(signal);
    return;
  }
  if (signal == SIGFPE) fail("integer division by zero, or of the least integer by -1");
  if (signal == SIGILL || signal == SIGTRAP) fail("misaligned access through a plain pointer");
  if (block->shared.guards(info->si_addr)) block->shared.overrun(static_cast<char*>(info->si_addr));
  fail("out-of-bounds access through a plain pointer, at address %p", info->si_addr);
}

}  // namespace

void fail(const char* format, ...) {
  const int used = snprintf(launch->error, sizeof launch->error, "block %u, thread %u: ",
                            machine.block.x, machine.thread.x);
  va_list values;
  va_start(values, format);
  vsnprintf(launch->error + used, sizeof launch->error - used, format, values);
  va_end(values);
  preempted = true;
  suspend();  // For good.
  __builtin_unreachable();
}

// If it returns false, `error` says why.
extern "C" __attribute__((visibility("default"))) bool emulator_run(Launch* described) {
  launch = described;
  machine = {{}, {}, {unsigned(launch->threads), 1, 1}, {unsigned(launch->blocks), 1, 1}, nullptr,
             check_load, check_store, shuffle, sync_block, cluster_arrive, cluster_wait, store_to_peer,
             copy_async, commit_copies, wait_copies, after_atomic, spin, await_earlier, &hopper::functions};
  global = {launch->buffers, launch->buffers + launch->buffer_count};
  random_state = launch->seed;
  host_thread = pthread_self();
  ready_blocks.clear();
  spinning_blocks.clear();
  hopper::copies.clear();
  hopper::products.clear();

  struct sigaction action = {};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_NODEFER;  // The handler does not return, so it must block nothing.
  for (int signal : FAULTS) sigaction(signal, &action, &earlier_actions[signal]);
  const bool succeeded = run_grid();
  for (int signal : FAULTS) sigaction(signal, &earlier_actions[signal], nullptr);

  if (stacks.size > STACKS_KEPT * STACK_STRIDE) stacks.release();
  return succeeded;
}
