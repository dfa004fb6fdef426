// output[n, c, i, j] = epilogue(sum over r, s of input[n, c, row(i, r), column(j, s)] * weight[c, r, s]).
// The filter is a banded matrix from inputs to outputs, so 8 pieces of a channel through it are a product for the
// tensor cores. With a spread in place of a stride, this is also the input gradient. In a volume the taps along the
// slices are an outer loop.
//
// A block stays on its multiprocessor, and its warps wait only for the slot that they need next:
//
//   loaders -> a ring of tiles, and their filters' tables -> multipliers -> a ring of boxes -> crews that store them
//
// Only the first and the last know the tensors' layouts. A scout describes each tile's jobs while it is loaded, and
// each multiplier takes the next job as it becomes free.
//
// Tiles:  job = 8 pieces of up to PAIRS pairs of rows by 2 blocks of 8 columns, summed in registers. Blocks outside the
//         band, and rows and columns outside the image, are skipped.
// Limits: int8 or 16-bit elements. With a multiplier, a tile has one channel. Unless a ring holds the whole run, it
//         holds a job for each multiplier, so that none waits two phases ahead.
#include "ops/depthwise/banded/pipeline/results.cuh"

namespace chanwise::depthwise::pipeline {

inline constexpr bool loads_asynchronously = INPUT_GRAIN == any_grain && !PROLOGUE;
inline constexpr bool has_addends = FULL_BIAS || reads_residual;

// Of a copy's walk. Each batch queues behind the multipliers' loads, and few warps copy.
inline constexpr int steps_at_once = 2 * even_steps;

template <bool AfterCopies>
inline constexpr int warp_arrivals = AfterCopies ? 33 : 1;

template <bool AfterCopies = false>
__device__ inline void arrive_as_warp(int barrier) {
  if constexpr (AfterCopies) arrive_after_copies(barrier);
  sync_warp();
  if (lane_index() == 0) arrive(barrier);
}

// The multipliers, which would be idle, fill each slot of the tables for the first time.
__device__ inline Interval first_groups(const Pipeline& p, const Run& run) {
  return {0, lesser(run.group_of(run.tiles() - 1) + 1, p.tables.slots.value)};
}

/// What a copy needs to know of a tile or a box.
struct Transfer {
  Box box;
  int volume;
  Ring::Place slot;
};

__device__ inline Box whole_rows(Box box) {
  if (!FOLDED) box.missing = 0;
  return box;
}

// Finding a job's place takes some 400 instructions, so a lane does it rather than the whole warp that will run it.
__device__ inline void describe_jobs(const Pipeline& p, const Run& run, const Pointers& pointers) {
#pragma unroll 1
  for (int tile = 0; tile < run.tiles(); ++tile) {
    const Ring::Place slot = p.tiles[tile];
    wait_barrier(slot.empty, slot.phase - 1);
#pragma unroll 1
    for (int index = lane_index(); index < p.tile_jobs.value; index += 32) {
      const Job job(p, run, tile * p.tile_jobs.value + index);
      const Descriptor descriptor{job.exists() ? JobInputs(p, run, job) : JobInputs(), {p, run, job, pointers}};
      store_shared(slot.offset + index * descriptor_bytes, descriptor);
    }
    arrive_as_warp(slot.full);
  }
}

__device__ inline void load_tiles(const Pipeline& p, const Run& run, const Pointers& pointers, Crew crew) {
  const auto prologue = [&](int channel) { return norm_of<ACTIVATION_BEFORE>(p, pointers.before, channel); };
  Lookahead tiles(0, 1, [&](int number) {
    const Tile tile = run[number];
    return Transfer{tile.input, tile.volume, p.tiles[number]};
  });
#pragma unroll 1
  for (int number = 0; number < run.tiles(); ++number) {
    const Transfer tile = tiles.next();
    wait_barrier(tile.slot.empty, tile.slot.phase - 1);
    load_tile<INPUT_INNERMOST, INPUT_GRAIN, MARGIN, false, steps_at_once>(
        p.input, whole_rows(tile.box), pointers.input + (VOLUMES ? tile.volume * p.geometry.input.image : 0), crew,
        tile.slot.offset, stage_if<PROLOGUE>(prologue));
    const int group = run.group_of(number), replaced = group - p.tables.slots.value;
    if (replaced >= 0 && number == run.first_tile_of(group)) {
      for (int user = greater(number - p.tiles.slots.value + 1, 0); user < run.first_tile_of(replaced + 1); ++user)
        wait_barrier(p.tiles[user].empty, p.tiles[user].phase);
      fill_tables(p, run, pointers.weight, {group, 1}, crew);
    }
    arrive_as_warp<loads_asynchronously>(tile.slot.full);
  }
  commit_copies();
  wait_copies<0>();
}

// A crew that has stored a box opens its slot for a later one, with the addends that that needs. Slots open in order,
// beyond the last box too: only that keeps a crew from waiting for a slot whose previous box is not full yet.
__device__ inline void store_boxes(const Pipeline& p, const Run& run, const Pointers& pointers, int first, Crew crew) {
  const Geometry& geometry = p.geometry;
  const auto transfer_of = [&](int number) {
    const OutputBox box(p, run, greater(number, 0));
    return Transfer{box, box.tile.volume, p.boxes[greater(number, 0)]};
  };
  Lookahead boxes(first - p.boxes.slots.value, p.crews, transfer_of);
#pragma unroll 1
  for (int number = first - p.boxes.slots.value; number < run.boxes(); number += p.crews) {
    const Transfer done = boxes.next();
    if (number >= 0) {
      wait_barrier(done.slot.full, done.slot.phase);
      store_tile<OUTPUT_INNERMOST, OUTPUT_GRAIN, steps_at_once>(
          p.output, whole_rows(done.box), pointers.output + (VOLUMES ? done.volume * geometry.output.image : 0), crew,
          done.slot.offset);
    }
    const int next = number + p.boxes.slots.value;
    if (has_addends && next < run.boxes()) {
      const auto [box, volume, slot] = transfer_of(next);
      if constexpr (FULL_BIAS) {
        load_tile<BIAS_INNERMOST, BIAS_GRAIN, 0, true>(
            p.full_bias, box, reinterpret_cast<const Element*>(pointers.bias) + volume * geometry.full_bias.image, crew,
            slot.offset);
      }
      if constexpr (reads_residual) {
        load_tile<RESIDUAL_INNERMOST, RESIDUAL_GRAIN, 0, true>(
            p.residual, box, pointers.residual + volume * geometry.residual.image, crew, slot.offset);
      }
    }
    if (next > 0 && p.crews > 1) wait_barrier(p.boxes[next - 1].empty, p.boxes[next - 1].phase);
    arrive_as_warp<has_addends>(p.boxes[next].empty);
  }
  commit_copies();
  wait_copies<0>();
}

// Does a job again whose sums are not finite.
template <class T = Part>
__device__ __noinline__ void redo(const Pipeline& p, float* parts, int place) {
  if constexpr (!is_same<T, i8>) {
    const auto outputs = load_shared<JobOutputs>(place + sizeof(JobInputs));
    Results results(p, outputs);
#pragma unroll 1
    for (int pair = 0; 2 * pair < p.strip_rows; ++pair) {
      Choose<is_same<T, i8>, T, float> sums[2][4] = {};
#pragma unroll 1
      for (int block = 0; block < 2; ++block) {
        CarefulSums<T> careful(5 * (u32{results.has(pair, block, 0)} + 2 * u32{results.has(pair, block, 1)}));
        multiply_carefully(careful, p, place, pair, block);
        float own[4];
        careful.finish(own);
#pragma unroll
        for (int i = 0; i < 8; ++i) sums[i / 4][i % 4] = i / 4 == block ? own[i % 4] : sums[i / 4][i % 4];
      }
      results.keep(sums, pair, true);
    }
    if constexpr (SUMS) results.store_sums(parts);
  }
}

__device__ inline void take_jobs(const Pipeline& p, const Run& run, const Pointers& pointers) {
  fill_tables(p, run, pointers.weight, first_groups(p, run), {thread_index(), 32 * p.multipliers});
  sync_warps(1, p.multipliers);
#pragma unroll 1
  while (true) {
    const int number = first_lane(lane_index() == 0 ? add_shared(ticket_offset, 1) : 0);
    int tile_number = number;
    const int index = p.tile_jobs.take_from(tile_number);
    if (tile_number >= run.tiles()) return;
    const Ring::Place tile = p.tiles[tile_number];
    const int place = tile.offset + index * descriptor_bytes;
    wait_barrier(tile.full, tile.phase);
    PairSums sums[PAIRS];
    multiply(sums, p, place);
    const auto job = load_shared<JobOutputs>(place + sizeof(JobInputs));
    if (are_finite(sums)) {
      arrive_as_warp(tile.empty);
      Results results(p, job);
      wait_barrier(job.box.empty, job.box.phase);
      if (!FUSED && p.has_bias) {  // in a branch, since most layers have none
#pragma unroll
        for (int i = 0; i < 8 * PAIRS; ++i) sums[i / 8][i / 4 % 2][i % 4] += job.finisher.bias;
      }
#pragma unroll
      for (int pair = 0; pair < PAIRS; ++pair) results.keep(sums[pair], pair, FUSED);
      if constexpr (SUMS) results.store_sums(pointers.parts);
    } else {
      wait_barrier(job.box.empty, job.box.phase);
      redo(p, pointers.parts, place);
      arrive_as_warp(tile.empty);
    }
    arrive_as_warp(job.box.full);
  }
}

extern "C" __global__ void __launch_bounds__(RESIDENT_THREADS, 1)
    banded_pipeline(const __grid_constant__ Pipeline p, const Element* input, const Element* weight, Result* output,
                    const Bias* bias, const Element* residual, const float* weight_scales, const float* before,
                    const float* after, float* parts) {
  follow_earlier_kernels();
  const Pointers pointers{input, weight, output, bias, residual, weight_scales, before, after, parts};
  const int warp = warp_index();
#pragma unroll 1
  for (int slot = warp; slot < most_slots && lane_index() == 0; slot += thread_count() / 32) {
    const Ring::Place tile = p.tiles.at(slot), box = p.boxes.at(slot);
    init_barrier(tile.full, 1 + p.loaders * warp_arrivals<loads_asynchronously>);
    init_barrier(tile.empty, p.tile_jobs.value);
    init_barrier(box.full, p.jobs_in_box);
    init_barrier(box.empty, p.crew_warps.value * warp_arrivals<has_addends>);
  }
#pragma unroll 1
  for (int at = first_zero + thread_index() * block_bytes; at < end_of_zeros(STEPS, PAIRS, rows);
       at += thread_count() * block_bytes)
    store_shared(at, Packet<block_columns>{});
  if (thread_index() == 0) store_shared(ticket_offset, 0);
  const Run run(p);
  sync_block();
  if (run.tiles() <= 0) return;

  const int loader = warp - p.multipliers - 1;
  if (warp < p.multipliers) {
    take_jobs(p, run, pointers);
  } else if (warp == p.multipliers) {
    describe_jobs(p, run, pointers);
  } else if (loader < p.loaders) {
    load_tiles(p, run, pointers, {32 * loader + lane_index(), 32 * p.loaders});
  } else {
    int crew = loader - p.loaders;
    const int member = p.crew_warps.take_from(crew);
    store_boxes(p, run, pointers, crew, {32 * member + lane_index(), 32 * p.crew_warps.value});
  }
}

}  // namespace chanwise::depthwise::pipeline
