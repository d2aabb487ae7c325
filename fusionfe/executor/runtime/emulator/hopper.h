// TMA, mbarriers and wgmma, as a part of scheduler.cpp.
//
// What is asynchronous spoils its target at once, and happens only when a thread waits for it. So a stage that
// is released too early, or sums that are read too early, give NaN.
#pragma once

namespace hopper {

struct Barrier {
  uint32_t mark : 11, parity : 1, arrivals : 10, awaited : 10;
  int32_t bytes;  // Announced and not yet landed. A peer's copy may land before it is announced.
};
constexpr uint32_t MARK = 0x2b6;

struct BoxCopy { Block* block; char* to; Barrier* barrier; TensorMap map; int at[3]; };
struct Started { Wgmma product; int group; };
// A thread's own. While products are in flight, their sums are kept here.
struct Products {
  std::vector<Started> in_flight;
  std::map<float*, std::vector<float>> sums;
  int groups = 0;
  bool is_fenced = false;
};

std::vector<BoxCopy> copies;
std::map<Thread*, Products> products;

uint32_t address_of(const Block& b, const char* p) { return p - b.shared.begin + ARENA_ADDRESS; }
char* swizzled(const Block& b, uint32_t address) { return b.shared.begin + ((address ^ (address >> 3 & 0x70)) - ARENA_ADDRESS); }
int box_bytes(const TensorMap& map) { return 128 * map.rows; }

Block& block_at(int rank) { return rank == OWN_BLOCK ? *block : peer_at(rank, "an access to"); }
char* beside(const void* here, Block& b) { return b.shared.begin + (static_cast<const char*>(here) - block->shared.begin); }

Barrier& barrier_at(const void* here, Block& b) {
  block->shared.check(here, 8);
  Barrier& barrier = *reinterpret_cast<Barrier*>(beside(here, b));
  if (barrier.mark != MARK) fail("use of an mbarrier that is not initialised");
  return barrier;
}

void end_phase_if_complete(Barrier& barrier) {
  progressed = true;
  if (!barrier.awaited && !barrier.bytes) barrier.parity ^= 1, barrier.awaited = barrier.arrivals;
}

void init(void* barrier, int arrivals) {
  block->shared.check(barrier, 8);
  *static_cast<Barrier*>(barrier) = {MARK, 0, uint32_t(arrivals), uint32_t(arrivals), 0};
}

void arrive(void* here, int rank, int bytes) {
  Barrier& barrier = barrier_at(here, block_at(rank));
  if (!barrier.awaited) fail("more arrivals at an mbarrier than its phase has");
  barrier.awaited--, barrier.bytes += bytes;
  end_phase_if_complete(barrier);
  after_atomic();
}

void copy_box(void* here, int rank, const TensorMap* map, int x, int y, int z, void* barrier) {
  check_awaited("a load");
  if (address_of(*block, static_cast<char*>(here)) % 1024) fail("a swizzled box must start at a multiple of 1024");
  block->shared.check(here, 16);
  block->shared.check(static_cast<char*>(here) + box_bytes(*map) - 16, 16);
  if (x % 8) fail("a box must start at a multiple of 16 bytes in its rows");
  Block& b = block_at(rank);
  poison(beside(here, b), box_bytes(*map));
  copies.push_back({&b, beside(here, b), &barrier_at(barrier, b), *map, {x, y, z}});
}

void land(const BoxCopy& copy) {
  const TensorMap& map = copy.map;
  for (int row = 0; row < map.rows; row++)
    for (int column = 0; column < 64; column++) {
      const unsigned long long x = copy.at[0] + column, y = copy.at[1] + row, z = copy.at[2];
      const char* from = map.first + 2 * x + y * map.strides[0] + z * map.strides[1];
      uint16_t element = 0;
      if (x < map.sizes[0] && y < map.sizes[1] && z < map.sizes[2]) global.check_load(from, 2), memcpy(&element, from, 2);
      memcpy(swizzled(*copy.block, address_of(*copy.block, copy.to) + 128 * row + 2 * column), &element, 2);
    }
  copy.barrier->bytes -= box_bytes(map);
  end_phase_if_complete(*copy.barrier);
}

void wait(void* here, unsigned parity) {
  Barrier& barrier = barrier_at(here, *block);
  while (barrier.parity == parity) {
    const auto copy = std::find_if(copies.begin(), copies.end(), [&](const BoxCopy& c) { return c.barrier == &barrier; });
    if (copy == copies.end()) spin();
    else land(*copy), copies.erase(copy);
  }
}

float widened(uint16_t bits, bool is_bf16) {
  const uint32_t moved = (bits & 0x8000u) << 16 | (bits & 0x7fffu) << 13;
  const bool is_finite = (bits & 0x7c00) != 0x7c00;
  const uint32_t word = is_bf16 ? uint32_t(bits) << 16 : is_finite ? moved : moved | 0x7f800000;
  float value;
  memcpy(&value, &word, 4);
  return is_bf16 ? value : value * 0x1p112f;
}

// The 16 elements along the contraction of one row of `a` or `b`, by PTX's layouts for a swizzle of 128 bytes.
void read_row(const Wgmma& product, int operand, int row, float* values) {
  const unsigned long long descriptor = product.descriptors[operand];
  const auto field = [=](int bit) { return uint32_t(descriptor >> bit & 0x3fff) * 16; };
  const uint32_t start = field(0), leading = field(16), stride = field(32);
  for (int k = 0; k < 16; k++) {
    const uint32_t offset = product.is_across[operand] ? row % 64 * 2 + row / 64 * leading + k % 8 * 128 + k / 8 * stride
                                                       : row % 8 * 128 + row / 8 * stride + k * 2;
    const char* element = swizzled(*block, start + offset);
    if (element < block->shared.begin || element >= block->shared.end) block->shared.overrun(element);
    values[k] = widened(*reinterpret_cast<const uint16_t*>(element), product.is_bf16);
  }
}

void carry_out(const Wgmma& product, float* sums) {
  const int lane = machine.thread.x % 32, first_row = machine.thread.x / 32 % 4 * 16 + lane / 4;
  float a[2][16], b[16];
  for (int half = 0; half < 2; half++) read_row(product, 0, first_row + 8 * half, a[half]);
  for (int n = 0; n < product.columns / 4; n++) {
    read_row(product, 1, n / 2 * 8 + lane % 4 * 2 + n % 2, b);
    for (int half = 0; half < 2; half++) {
      float& sum = sums[n / 2 * 4 + half * 2 + n % 2];
      double total = sum;
      for (int k = 0; k < 16; k++) total += double(a[half][k]) * b[k];
      sum = float(total);
    }
  }
}

void multiply(const Wgmma& product) {
  Products& own = products[thread];
  for (unsigned long long descriptor : product.descriptors) {
    if (descriptor >> 46 != 1 << 16) fail("only descriptors with a swizzle of 128 bytes are emulated");
    const char* first = swizzled(*block, (descriptor & 0x3fff) * 16);
    for (const BoxCopy& copy : copies)
      if (copy.to <= first && first < copy.to + box_bytes(copy.map)) fail("wgmma reads a box that nobody has waited for");
  }
  if (!own.sums.count(product.sums)) {
    if (!own.is_fenced) fail("wgmma with no fence before it");
    own.sums[product.sums].assign(product.sums, product.sums + product.columns / 2);
    poison(reinterpret_cast<char*>(product.sums), 2 * product.columns);
  }
  own.in_flight.push_back({product, own.groups});
}

void fence() { products[thread].is_fenced = true; }
void commit() { products[thread].groups++; }

void wait_products(int pending_groups) {
  Products& own = products[thread];
  auto next = own.in_flight.begin();
  for (; next != own.in_flight.end() && next->group < own.groups - pending_groups; ++next)
    carry_out(next->product, own.sums[next->product.sums].data());
  own.in_flight.erase(own.in_flight.begin(), next);
  if (!own.in_flight.empty()) return;
  for (const auto& [registers, values] : own.sums) std::copy(values.begin(), values.end(), registers);
  own = {};
}

const Hopper functions = {init, arrive, wait, copy_box, multiply, fence, commit, wait_products};

}  // namespace hopper
