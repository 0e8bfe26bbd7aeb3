// Switching between the stacks of CUDA threads, all on one CPU thread.
#pragma once
#include <cstddef>
#include <cstring>

#if defined(__x86_64__) && !defined(OPBENCH_PORTABLE_FIBERS)

// swapcontext makes a system call for the signal mask, and is 30 times slower than this.
struct Fiber { void* stack_pointer; };
extern "C" void opbench_switch_fiber(Fiber* from, Fiber* to);
asm(R"(
  .pushsection .text
  .hidden opbench_switch_fiber
  .globl opbench_switch_fiber
opbench_switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

inline void switch_fiber(Fiber& from, Fiber& to) { opbench_switch_fiber(&from, &to); }

inline void start_fiber(Fiber& fiber, char* stack, size_t bytes, void (*body)()) {
  // Six saved registers, the address to return to, and a null return address for `body`.
  void** frame = reinterpret_cast<void**>(stack + bytes) - 8;
  std::memset(frame, 0, 8 * sizeof(void*));
  frame[6] = reinterpret_cast<void*>(body);
  fiber.stack_pointer = frame;
}

#else
#include <ucontext.h>

using Fiber = ucontext_t;

inline void switch_fiber(Fiber& from, Fiber& to) { swapcontext(&from, &to); }

inline void start_fiber(Fiber& fiber, char* stack, size_t bytes, void (*body)()) {
  getcontext(&fiber);
  fiber.uc_stack.ss_sp = stack;
  fiber.uc_stack.ss_size = bytes;
  fiber.uc_link = nullptr;
  makecontext(&fiber, body, 0);
}

#endif
