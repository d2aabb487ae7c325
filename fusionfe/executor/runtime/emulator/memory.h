// The memory of a launch, and the checks on it.
#pragma once
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>

// Ends the launch with an error about the running thread.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fail(const char* format, ...);

// What unwritten memory holds, by the parity of its address. POISON, a macro, is NaN in each float type.
inline uint8_t poison_at(const char* p) { return uint8_t(POISON >> uintptr_t(p) % 2 * 8); }
inline void poison(char* begin, size_t bytes) {
  for (char* p = begin; p < begin + bytes; p += 2) *reinterpret_cast<uint16_t*>(p) = POISON;
}

// A tensor passed to the kernel. The same fields are in runtime.py.
struct Buffer {
  char *begin, *end;  // From its first element to past its last.
  char *storage, *storage_end;
  uint8_t* written;  // A flag for each byte of the storage, if the runtime allocated it.
  int parameter, writable;

  bool is_written(const char* p, int bytes) const {
    if (!written || !memchr(written + (p - storage), 0, bytes)) return true;
    // Torch does not keep the flags. If it has written any of this storage, take it to have written all.
    for (const char* q = storage; q < storage_end; q++)
      if (!written[q - storage] && uint8_t(*q) != poison_at(q)) return memset(written, 1, storage_end - storage);
    return false;
  }
};

struct GlobalMemory {
  const Buffer *first, *last;

  void check_load(const char* p, int bytes) const {
    const Buffer& buffer = find(p, bytes, false);
    if (!buffer.is_written(p, bytes))
      fail("read of unwritten memory, %d bytes at byte %td of parameter %d", bytes, p - buffer.begin, buffer.parameter);
  }

  void check_store(const char* p, int bytes) const {
    const Buffer& buffer = find(p, bytes, true);
    if (buffer.written) memset(buffer.written + (p - buffer.storage), 1, bytes);
  }

  const Buffer& find(const char* p, int bytes, bool store) const {
    if (uintptr_t(p) % bytes == 0)
      for (const Buffer* b = first; b < last; b++)
        if (b->begin <= p && p < b->end && bytes <= b->end - p && (b->writable || !store)) return *b;

    const char* access = store ? "store" : "load";
    if (first == last || uintptr_t(p) < 1 << 20) fail("out-of-bounds %s at address %p", access, p);
    auto distance = [p](const Buffer* b) { return p < b->begin ? b->begin - p : p < b->end ? 0 : p - b->end + 1; };
    const Buffer* nearest = first;
    for (const Buffer* b = first; b < last; b++)
      if (distance(b) < distance(nearest)) nearest = b;
    const bool inside = distance(nearest) == 0 && bytes <= nearest->end - p;
    fail("%s %s of %d bytes at byte %td of parameter %d, which spans %td bytes",
         uintptr_t(p) % bytes ? "misaligned" : inside ? "const-breaking" : "out-of-bounds", access, bytes,
         p - nearest->begin, nearest->parameter, nearest->end - nearest->begin);
  }
};

// Address space whose pages cost nothing until they are touched.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  ~Mapping() { release(); }

  bool reserve(size_t bytes, int protection) {
    release();
    void* mapped = mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) return false;
#ifdef MADV_NOHUGEPAGE
    madvise(mapped, bytes, MADV_NOHUGEPAGE);
#endif
    begin = static_cast<char*>(mapped), size = bytes;
    return true;
  }
  void release() {
    if (begin) munmap(begin, size);
    begin = nullptr, size = 0;
  }
  bool holds(const void* p) const { return begin <= p && p < begin + size; }

  char* begin = nullptr;
  size_t size = 0;
};

// A block's shared memory. Kernels reach it through plain pointers, so it ends where inaccessible pages
// begin, and the rest of its own pages is poison that must stay untouched.
class SharedMemory {
 public:
  bool allocate(size_t wanted) {
    constexpr size_t GUARD = 1 << 18;
    const size_t page = sysconf(_SC_PAGESIZE), pages = (wanted + page - 1) / page * page;
    if (!mapping.reserve(GUARD + pages + GUARD, PROT_NONE)) return false;
    open = mapping.begin + GUARD, open_end = open + pages;
    begin = open_end - (wanted + 15) / 16 * 16, end = begin + wanted;
    if (pages && mprotect(open, pages, PROT_READ | PROT_WRITE)) return false;
    poison(open, pages);
    return true;
  }
  void reset() { poison(begin, end - begin); }

  void check(const void* shared, int bytes) const {
    const char* p = static_cast<const char*>(shared);
    if (p < begin || p + bytes > end) overrun(p);
    if (uintptr_t(p) % bytes) fail("misaligned access of %d bytes at byte %td of shared memory", bytes, p - begin);
  }
  // Returns a byte outside the arena that was written, if there is one.
  const char* damage() const {
    for (const char* p = open; p < open_end; p++)
      if ((p < begin || p >= end) && uint8_t(*p) != poison_at(p)) return p;
    return nullptr;
  }
  bool guards(const void* p) const { return mapping.holds(p); }
  [[noreturn]] void overrun(const char* p) const {
    fail("shared memory overrun at byte %td of %td", p - begin, end - begin);
  }

  char *begin, *end;

 private:
  Mapping mapping;
  char *open, *open_end;
};
