#include "emulator/fiber.h"

#include <sys/mman.h>

#include <cerrno>
#include <new>
#include <system_error>

namespace chanwise::emulator {
namespace {

constexpr std::size_t stack_bytes = 256 * 1024;
constexpr std::size_t guard_bytes = 64 * 1024;  // the largest page of either architecture

// Frame is what a switch pops: the registers that a callee must preserve, and the address at which to go on.
#if defined(__x86_64__)

struct Frame {
  void* registers[6];
  void (*resume)();
  void* caller;  // leaves a new fiber's stack aligned as after a call
};

asm(R"(
  .pushsection .text
  .globl chanwise_switch_context
  .type chanwise_switch_context, @function
  .p2align 4
chanwise_switch_context:
  .irp saved, rbx, rbp, r12, r13, r14, r15
  push %\saved
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp saved, r15, r14, r13, r12, rbp, rbx
  pop %\saved
  .endr
  ret
  .popsection
)");

#elif defined(__aarch64__)

struct Frame {
  void* registers[19];
  void (*resume)();
};

asm(R"(
  .macro each_pair move
  \move d8, d9, [sp, 0]
  \move d10, d11, [sp, 16]
  \move d12, d13, [sp, 32]
  \move d14, d15, [sp, 48]
  \move x19, x20, [sp, 64]
  \move x21, x22, [sp, 80]
  \move x23, x24, [sp, 96]
  \move x25, x26, [sp, 112]
  \move x27, x28, [sp, 128]
  \move x29, x30, [sp, 144]
  .endm

  .pushsection .text
  .globl chanwise_switch_context
  .type chanwise_switch_context, %function
  .p2align 4
chanwise_switch_context:
  sub sp, sp, 160
  each_pair stp
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  each_pair ldp
  add sp, sp, 160
  ret
  .popsection
)");

#else
#error "The emulator's fibers need x86-64 or AArch64"
#endif

}  // namespace

Stacks::Stacks(int count) : bytes_(count * stack_bytes) {
  void* memory = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot map the fibers' stacks");
  memory_ = static_cast<std::byte*>(memory);
  for (int index = 0; index < count; ++index) mprotect(memory_ + index * stack_bytes, guard_bytes, PROT_NONE);
}

Stacks::~Stacks() { munmap(memory_, bytes_); }

Context Stacks::start(int index, void (*function)()) {
  // The lanes of a warp run in step. With equally aligned stacks, their frames would compete for the same cache sets.
  const std::size_t stagger = index % 32 * 384;
  return new (memory_ + (index + 1) * stack_bytes - stagger - sizeof(Frame)) Frame{.resume = function};
}

}  // namespace chanwise::emulator
