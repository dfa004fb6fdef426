// Cooperative threads. A switch moves a few registers, where swapcontext would make a system call.
#pragma once

#include <cstddef>

namespace chanwise::emulator {

/// A suspended flow of control: its stack pointer, with its registers saved just above.
using Context = void*;

/// Suspends the caller into `from` and resumes `to`.
extern "C" void chanwise_switch_context(Context* from, Context to);

/// Stacks for `count` fibers, each above a guard page. Only the pages in use take memory.
class Stacks {
 public:
  explicit Stacks(int count);
  ~Stacks();
  Stacks(const Stacks&) = delete;
  Stacks& operator=(const Stacks&) = delete;

  /// A context that calls `function`, which must never return, on stack `index`. Abandons what ran there before.
  Context start(int index, void (*function)());

 private:
  std::size_t bytes_;
  std::byte* memory_;
};

}  // namespace chanwise::emulator
