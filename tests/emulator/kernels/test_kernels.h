// What the emulator's test kernels share with their tests.
#pragma once

namespace chanwise::test_kernels {

/// The mistake that a kernel is compiled with, as its constant `planted`.
enum class Bug {
  none,
  // reverse
  no_commit,
  no_wait,
  wait_leaves_group,
  no_barrier,
  wait_after_barrier,
  no_barrier_before_reuse,
  no_warp_sync,
  same_destination,
  global_overrun,
  global_underrun,
  global_misaligned,
  store_to_input,
  shared_overrun,
  shared_underrun,
  shared_misaligned,
  lane_exits,
  lane_skips_shuffle,
  barrier_in_both_branches,
  barrier_for_each_warp,
  shuffle_across_warps,
  // product
  row_misaligned,
  no_sync_before_matrices,
};

struct Reversal {
  int rounds;
  int count;
};

struct Repeats {
  int count;
};

/// What some threads do to one word of shared memory, step by step.
struct Script {
  enum Action { read, write, sync_warps, sync_block };
  struct Step {
    Action action;
    int thread;
  };

  Step steps[8];
};

}  // namespace chanwise::test_kernels
