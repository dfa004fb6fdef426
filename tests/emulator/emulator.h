// Runs a GPU launch on the host, from the kernel's own source, and stops at the first thing that a GPU might get wrong.
//
// Found: accesses that are out of bounds or misaligned, stores to inputs, races in shared memory, asynchronous copies
// used before their wait, divergence within a warp, a shuffle or a barrier that splits a wavefront, deadlocks, and
// launches that do not fit the kernel.
// Not found: races in global memory, overruns of local arrays, endless loops, and how tensor cores round as they add.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <stdexcept>

#include "runtime/launch.h"

namespace chanwise::emulator {

/// Global memory that a launch may touch.
struct Buffer {
  void* begin;
  std::size_t bytes;
  bool writable;
};

/// A mistake of the kernel or of its launch. The message names it, with the source line, block, thread and address.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// For AMD cards, kernels get those cards' own code for shuffles and matrices, and their limits.
enum class Target : std::uint8_t { nvidia, amd_wave32, amd_wave64 };

/// `buffers` must cover the workspace too. A kernel that does not compile is a std::runtime_error. Thread-safe.
void run(const Launch& launch, const Operands& operands, void* workspace, std::span<const Buffer> buffers,
         Target target = Target::nvidia);

/// Fills the cache on all cores, where `run` would compile one kernel at a time.
void precompile(std::span<const Kernel> kernels);

}  // namespace chanwise::emulator
