// Stacks that take turns on one thread of the host.
#pragma once
#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) && defined(__ELF__) && !defined(PORTABLE_FIBERS)

// Saves the registers that a callee must keep on one stack, and takes them from another.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
  .hidden switch_stack
  .globl switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

struct Fiber {
  void* top;

  // `body` must never return.
  void prepare(char* stack, size_t size, void (*body)()) {
    void** frame = reinterpret_cast<void**>(uintptr_t(stack + size) & ~uintptr_t(15)) - 8;
    frame[6] = reinterpret_cast<void*>(body);  // After six registers, and aligned as a call would leave it.
    frame[7] = nullptr;
    top = frame;
  }
  void switch_to(Fiber& other) { switch_stack(&top, other.top); }
};

#else  // Far slower: each switch is a system call.

#include <ucontext.h>

struct Fiber {
  ucontext_t context;

  void prepare(char* stack, size_t size, void (*body)()) {
    getcontext(&context);
    context.uc_stack.ss_sp = stack;
    context.uc_stack.ss_size = size;
    context.uc_link = nullptr;
    makecontext(&context, body, 0);
  }
  void switch_to(Fiber& other) { swapcontext(&context, &other.context); }
};

#endif
