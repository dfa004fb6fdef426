// output[n, c, i, j] = epilogue(sum over r, s of input[n, c, row(i, r), column(j, s)] * weight[c, r, s]), on Hopper's
// asynchronous tensor cores. With a spread in place of a stride, this is also the input gradient.
//
// A product takes 2 rows by 8 columns of the input, in each of 64 pieces, to GROUP_ROWS rows by 8 columns of the
// output. The input is the left factor and comes from registers, so its rows need no alignment and no zeros around
// them. Each is used once, and so they stream through a small ring. The teams fill each other's pauses.
//
// Tiles:  block = TEAMS teams, each with a run of jobs, a table, a ring, and one more warp that feeds the ring;
//         job   = 64 pieces of GROUPS groups of rows, summed in registers. A pair of rows meets the groups in its reach
//         on all the band's DIAGONALS. Rows outside the image are skipped.
// Limits: sm_90a, images whose columns are innermost, and 16-bit elements or floats split in two. No addend but a bias
//         for each channel.
#include "ops/depthwise/banded/warpgroup/marks.cuh"
#include "ops/depthwise/banded/warpgroup/results.cuh"

namespace chanwise::depthwise::warpgroup {

__device__ __forceinline__ void take_jobs(const Parameters& p, const Team& team, const Element* input,
                                          const Element* weight, Element* output, const Element* bias) {
  clear_table(team);
  int channel = -1, chunk = 0;
  team.for_each_job([&](int number, bool is_careful) {
    const Job job(p, number);
    if (job.channel != channel) fill_table(p, team, weight, channel = job.channel);
    if (is_careful) Marks::clear(p, team, job);

    const Reader reader(p, job);
    Sums sums = {};
#pragma unroll 1
    for (int row = job.first_row; row < job.end_row; row += p.chunk_rows) {
      const Ring::Place slot = team.slot_of(p, chunk++);
      Cursor cursor(p, slot.offset, row);
      const int end = Cursor::tap_row_of(p, lesser(row + p.chunk_rows, job.end_row));
      wait_barrier(slot.full, slot.phase);
      if (is_careful) mark_and_erase(p, team, reader, cursor, end);
      if (chunk == 1 && p.staggers && team.number > 0) wait_barrier(team.home - p.home_bytes + has_started, 0);
      add_pairs(sums, p, team, reader, cursor, end);
      arrive(slot.empty);
      if (chunk == 1) arrive(team.home + has_started);
    }
    if (!is_careful && !are_finite(sums)) team.ask_for_care();

    const Finisher finisher = Finisher::of(p.geometry, p.has_bias ? bias : nullptr, nullptr, job.channel);
    u32 spoilt[2] = {};
    if (is_careful) {
      const Marks marks = Marks::load(team);
#pragma unroll
      for (int i = 0; i < 4 * strip_rows; ++i) {
        float& sum = sums[i / 4 / GROUP_ROWS][i / 4 % GROUP_ROWS][i % 4];
        if (parts > 1) spoilt[i % 4 / 2] |= u32{!is_finite(sum)} << i / 4;
        sum = marks.added_to(sum, i / 4, i % 4);
      }
    }
    if (!FUSED && p.has_bias) {  // in a branch, since most layers have none
#pragma unroll
      for (int i = 0; i < 4 * strip_rows; ++i) sums[i / 4 / GROUP_ROWS][i / 4 % GROUP_ROWS][i % 4] += finisher.bias;
    }
#pragma unroll
    for (int which = 0; which < 2; ++which) Results(sums, p, job, finisher, which).store(output);
    if (parts > 1 && is_careful) store_by_definition(p, job, spoilt, finisher, input, weight, output);
  });
}

__device__ inline void feed_jobs(const Parameters& p, const Team& team, const Element* input, const Element* weight) {
  const Geometry& geometry = p.geometry;
  int chunk = 0;
  team.for_each_job([&](int number, bool /*is_careful*/) {
    const Job job(p, number);
    prefetch_if(lane_index() < geometry.axes[1].taps, weight + geometry.first_tap +
                                                          job.channel * geometry.weight.channel +
                                                          lane_index() * geometry.weight.spatial[1]);
    feed(p, team, job, input, chunk);
  });
}

extern "C" __global__ void __launch_bounds__((TEAMS + 1) * team_threads, 1)
    banded_warpgroup(const __grid_constant__ Parameters p, const Element* input, const Element* weight, Element* output,
                     const Element* bias) {
  follow_earlier_kernels();
  const int warp = warp_index(), feeder = warp - TEAMS * team_warps;
  const Team team(p, feeder < 0 ? warp / team_warps : feeder);
  if (feeder >= 0 && feeder < TEAMS) team.prepare(p);
  if (thread_index() < zero_bytes / 4) store_shared(4 * thread_index(), 0);
  sync_block();
  if (feeder >= 0) {
    lend_registers<feeder_registers>();
    if (feeder < TEAMS) feed_jobs(p, team, input, weight);
  } else {
    borrow_registers<team_registers(TEAMS)>();
    take_jobs(p, team, input, weight, output, bias);
  }
}

}  // namespace chanwise::depthwise::warpgroup
