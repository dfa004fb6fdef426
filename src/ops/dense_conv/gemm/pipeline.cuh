// The loop over the depth. Every thread copies, and every warp multiplies, around a ring of stages with one barrier a
// step. A kernel's `Loader` does the gathering. It has:
//
//   row_lines, column_lines           as in products.cuh
//   steps                             how many there are
//   u32 fetch(stage)                  starts the next step's copies, and returns a note for `transform`
//   transforms(panel)                 whether a panel's pieces need changing when they have arrived
//   transform(piece, panel, turn, note)
#pragma once

#include "ops/dense_conv/gemm/products.cuh"

namespace chanwise::dense_conv::gemm {

__device__ inline int next_stage(int stage) { return stage + stage_bytes == ring_bytes ? 0 : stage + stage_bytes; }

template <class Loader>
__device__ __forceinline__ void prepare(const Loader& loader, int stage, u32 note) {
#pragma unroll
  for (int panel = 0; panel < panels; ++panel) {
    if (!splits && !Loader::transforms(panel)) continue;
    loader.rewrite(stage, panel, [&](Piece piece, int turn) { return loader.transform(piece, panel, turn, note); });
  }
}

/// Calls `visit` with the same element of two sets of sums.
template <class Visit>
__device__ __forceinline__ void for_each_sum(Sums& first, Sums& second, const Visit& visit) {
#pragma unroll
  for (int i = 0; i < TEAM_PANELS * column_blocks * 4; ++i) {
    const int panel = i / 4 / column_blocks, block = i / 4 % column_blocks;
    visit(first[panel][block][i % 4], second[panel][block][i % 4]);
  }
}

/// `totals` must start as zeros.
template <class Loader>
__device__ __forceinline__ void sum_steps(Loader& loader, const ThreadPosition& position, Sums& totals) {
  u32 notes[AHEAD] = {};  // of the steps in flight, the oldest first
#pragma unroll
  for (int step = 0; step < AHEAD; ++step) {
    if (step < loader.steps) notes[step] = loader.fetch(step * stage_bytes);
    commit_copies();
  }

  int step = 0, stage = 0, vacant = AHEAD * stage_bytes;
  const auto fetch_ahead = [&] {
#pragma unroll
    for (int i = 1; i < AHEAD; ++i) notes[i - 1] = notes[i];
    if (step + AHEAD < loader.steps) notes[AHEAD - 1] = loader.fetch(vacant);
    commit_copies();
  };
  const auto sum_up_to = [&](int end, Sums& sums) {
    pin(sums);
#pragma unroll 1
    for (; step < end; ++step, stage = next_stage(stage), vacant = next_stage(vacant)) {
      wait_copies<AHEAD - 1>();
      prepare(loader, stage, notes[0]);
      if constexpr (engine == Engine::warpgroup) {
        publish_shared();
        wait_products<LAG>();
      }
      sync_block();  // This step is ready, and no warp reads the vacant stage any more.
      if constexpr (engine != Engine::warpgroup) fetch_ahead();
      multiply<Loader::row_lines, Loader::column_lines>(sums, position, stage);
      if constexpr (engine == Engine::warpgroup) fetch_ahead();
    }
    settle(sums);
  };

  if constexpr (FLUSHES) {
    while (step < loader.steps) {
      Sums sums = {};
      sum_up_to(lesser(step + flush_steps, loader.steps), sums);
      for_each_sum(totals, sums, [](Sum& total, Sum sum) { total += sum; });
    }
  } else {
    sum_up_to(loader.steps, totals);
  }
}

}  // namespace chanwise::dense_conv::gemm
