// Kernels that test the emulator. They are right unless the constant `planted` names a Bug.
#include "device/ptx.cuh"
#include "emulator/kernels/test_kernels.h"

namespace chanwise::test_kernels {

constexpr Bug bug = static_cast<Bug>(planted);
constexpr int threads = 64;

// Each block reverses `rounds` runs of 64 words: it swaps the warps' halves in one tile, then mirrors each half in
// another. Words from `count` on read as zero.
extern "C" __global__ void __launch_bounds__(threads, (1 + 1))
    reverse(const __grid_constant__ Reversal p, const u32* __restrict__ input, u32* __restrict__ output) {
  constexpr int second_tile = 4 * threads;
  const int thread = thread_index();
  if (bug == Bug::lane_exits && thread == 5) return;
  for (int round = 0; round < p.rounds; ++round) {
    const int at = (block_index() * p.rounds + round) * threads + thread;
    const char* source = reinterpret_cast<const char*>(input + at) + (bug == Bug::global_misaligned ? 2 : 0);
    copy_async<4>(4 * thread, source, at < p.count || bug == Bug::global_overrun);
    if (bug != Bug::no_commit) commit_copies();
    if (bug != Bug::no_wait && bug != Bug::wait_after_barrier) wait_copies<bug == Bug::wait_leaves_group>();
    if ((bug == Bug::barrier_in_both_branches && thread % 2) || (bug == Bug::barrier_for_each_warp && thread < 32)) {
      sync_block();
    } else if (bug != Bug::no_barrier) {
      sync_block();
    }
    if (bug == Bug::wait_after_barrier) wait_copies<0>();

    u32 word = load_shared<u32>(4 * (thread ^ 32) - (bug == Bug::shared_underrun ? 4 : 0));
    const int slot = bug == Bug::same_destination ? thread / 2 : thread + (bug == Bug::shared_overrun ? 64 : 0);
    store_shared(second_tile + 4 * slot + (bug == Bug::shared_misaligned ? 2 : 0), word);
    if (bug != Bug::lane_skips_shuffle || thread != 5) first_lane(0);  // orders nothing
    if (bug == Bug::shuffle_across_warps) exchange_lanes(0, 32);
    if (bug != Bug::no_warp_sync) sync_warp();

    word = load_shared<u32>(second_tile + 4 * (thread ^ 31));
    store_global((bug == Bug::store_to_input ? const_cast<u32*>(input) : output) + at - (bug == Bug::global_underrun),
                 word);
    if (bug != Bug::no_barrier_before_reuse) sync_block();
  }
}

// One warp's result (16x16) = count * a (16x16) * b (16x16), all row-major. The left half takes one instruction and the
// right half two.
extern "C" __global__ void product(Repeats p, const Packet<8>* a, const Packet<8>* b, u32* result) {
  constexpr int row_bytes = 32, b_tile = 16 * row_bytes;
  const int lane = thread_index();
  store_shared(16 * lane, load_global(a + lane));
  store_shared(b_tile + 16 * lane, load_global(b + lane));
  if (bug != Bug::no_sync_before_matrices) sync_warp();

  const int row = lane % 16 * row_bytes + lane / 16 * 16;
  float sums[2][4] = {};
  for (int repeat = 0; repeat < p.count; ++repeat) {
    u32 a_words[4], b_words[4];
    load_matrices<false>(a_words, row + (bug == Bug::row_misaligned && lane == 3 ? 8 : 0));
    load_matrices<true>(b_words, b_tile + row);
    multiply_16<T>(sums[0], a_words, b_words[0], b_words[1]);
    multiply_8<T>(sums[1], a_words[0], a_words[1], b_words[2]);
    multiply_8<T>(sums[1], a_words[2], a_words[3], b_words[3]);
  }
#pragma unroll
  for (int right = 0; right < 2; ++right) {
    for (int lower = 0; lower < 2; ++lower) {
      store_global(result + (8 * lower + lane / 4) * 8 + 4 * right + lane % 4,
                   narrow_pair<T>(sums[right][2 * lower], sums[right][2 * lower + 1]));
    }
  }
}

// The first warp leaves at once. Each thread of the others writes its warp's sum of thread indices, its first lane's
// index, and the first value in shared memory, which is then cleared.
extern "C" __global__ void survey(Repeats, double* output) {
  const int thread = thread_index();
  if (thread < 32) return;
  double sum = thread;
  for (int mask = 1; mask < 32; mask *= 2) sum += exchange_lanes(sum, mask);
  double* mine = output + 3 * (block_index() * (thread_count() - 32) + thread - 32);
  store_global(mine, sum);
  store_global<double>(mine + 1, first_lane(thread));
  store_global<double>(mine + 2, widen(load_shared<T>(0)));
  sync_block();
  if (thread == 32) store_shared(0, narrow<T>(0));
}

extern "C" __global__ void play(Script script) {
  for (const auto [action, thread] : script.steps) {
    if (action == Script::read && thread == thread_index()) load_shared<u32>(0);
    if (action == Script::write && thread == thread_index()) store_shared<u16>(2, 0);
    if (action == Script::sync_warps) sync_warp();
    if (action == Script::sync_block) sync_block();
  }
}

}  // namespace chanwise::test_kernels
