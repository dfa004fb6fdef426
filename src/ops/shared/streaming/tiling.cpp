#include "ops/shared/streaming/tiling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <iterator>
#include <tuple>

#include "chanwise/tensor.h"
#include "ops/shared/cost.h"
#include "ops/shared/partial_sums.h"
#include "ops/shared/streaming/stream_parameters.h"

namespace chanwise::streaming {
namespace {

constexpr i64 largest_count = 1 << 30;  // of blocks or segments, so that sums of them fit in an int

// Beyond this, too few warps are resident to hide the latency of memory, and a kernel takes long to compile.
constexpr int most_registers = 160;

bool gives_all_gradients(const Workload& work) { return work.backward && work.writes_steps; }
int overrun_of(const Workload& work) { return gives_all_gradients(work) ? work.taps - 1 : 0; }
int run_of(const Workload& work) { return max_alignment / work.element_bytes; }

// How many places of a row's window lie between the first tap and the last.
int reach_of(const Workload& work) { return (work.taps - 1) * std::min(work.dilation, run_of(work)); }

// How many separate pieces of a row that window holds.
int pieces_of(const Workload& work) { return work.dilation > run_of(work) ? work.taps : 1; }

// Beyond half a run, the activation's derivative costs more than taking it from other lanes.
int lenders_of(const Workload& work) {
  const bool pays = gives_all_gradients(work) && work.activated && work.taps > 4;
  return pays && !work.masked && work.dilation == 1 ? ceil_div(reach_of(work), run_of(work)) : 0;
}

// The columns kernels walk along each phase of a dilated filter as along an image.
Workload in_phases(Workload work) {
  work.images *= work.dilation;
  work.steps = ceil_div(work.steps, work.dilation);
  work.dilation = 1;
  return work;
}

// The counts of registers and instructions are read off the code for sm_90.
int registers_of(const Workload& work, const Tiling& tiling) {
  const int loaded = work.tensors - int{work.writes_steps} - (work.backward ? work.gates : 0) + int{work.masked};
  if (tiling.rows) {
    const int vectors = 1 + ceil_div(reach_of(work), run_of(work)) + (work.aligned ? 0 : pieces_of(work));
    return 16 + work.taps * (work.backward ? 3 : 1) + (reach_of(work) + 1) + 4 * vectors * loaded * tiling.depth;
  }
  const int words = ceil_div(tiling.channels * work.element_bytes, 4);
  return 16 + tiling.channels * (work.taps * (gives_all_gradients(work) ? 5 : 2) + 1) +
         words * (tiling.depth * loaded + work.taps * (1 + work.gates)) + (work.backward ? 8 : 4) * work.gates;
}

// What one thread does.
struct ThreadWork {
  double instructions = 0;
  double batches = 0;  // of loads, one after another
  double lines = 0;    // of the L1 cache, that its warp's accesses touch
  double traffic = 1;  // device memory's time, over that of moving each tensor once
};

ThreadWork thread_work_of(const Workload& work, const Tiling& tiling, CostWeights weights) {
  const double history = work.taps - 1;
  const double activation = !work.activated ? 0 : work.backward ? work.taps + 8 : 6;
  // As measured: from 6 taps on, the three windows of such a pass crowd the registers.
  const double crowding =
      gives_all_gradients(work) && work.activated && tiling.lenders == 0 ? 4.5 * std::max(work.taps - 5, 0) : 0;
  const double arithmetic = crowding + (work.taps + 3) * (gives_all_gradients(work) ? 2 : 1) * (work.masked ? 1.5 : 1) +
                            activation + (work.backward ? 5 : 2) * work.gates;
  const double results = tiling.channels * (work.taps + 1);
  const double setup = weights["streaming.setup"] + 6 * results +
                       (work.backward ? weights["streaming.backward_setup"] + 2 * results * (6 - tiling.lane_bits) : 0);
  const i64 segments = tiling.segments_per_part / tiling.side_by_side();
  if (tiling.rows) {
    const auto runs = static_cast<double>(round_up(segments, tiling.depth));
    const double halo = reach_of(work) * (2 + (tiling.lenders > 0 ? 2 : work.backward ? activation : 0));
    // The share of the warps that hold an end of a row, and so take the careful path as well.
    const double edges = std::min(64 / static_cast<double>(tiling.segments_per_image), 1.0);
    const double access = work.aligned ? weights["streaming.aligned_access"]
                                       : weights["streaming.shifted_access"] + weights["streaming.edge_access"] * edges;
    const int accesses = work.tensors + (pieces_of(work) - 1) * (work.backward ? 2 : 1);
    return {.instructions = setup + runs * (run_of(work) * arithmetic + halo + accesses * access),
            .batches = runs / tiling.depth,
            .lines = runs * work.tensors * (8 + 32 / static_cast<double>(tiling.segments_per_image))};
  }
  const i64 length = std::min(tiling.segment_steps, work.steps);
  const auto steps = static_cast<double>(segments * round_up(length + overrun_of(work), tiling.depth));
  const double lanes = 1 << tiling.lane_bits;
  const double run_bytes = lanes * tiling.channels * work.element_bytes;
  // The L2 cache still holds some of what a neighbouring segment has read.
  const double halo = tiling.segments_per_image > 1
                          ? weights["streaming.reread"] * (history + overrun_of(work)) / static_cast<double>(length)
                          : 0;
  // After each batch, the windows move back to where the loop expects them.
  const double moves = gives_all_gradients(work) ? 4 * history / tiling.depth : 0;
  return {.instructions =
              setup + 100 +
              steps * (tiling.channels * (arithmetic + moves) + weights["streaming.column_access"] * work.tensors),
          .batches = steps / tiling.depth,
          .lines = steps * (work.tensors * 32 / lanes * std::ceil(run_bytes / 128) + 64 * work.scattered_tensors),
          .traffic = 1 + halo + weights["streaming.run_bytes"] / std::max(run_bytes, 32.0)};
}

double estimate_us(const Workload& work, const Tiling& tiling, const Gpu& gpu) {
  const CostWeights weights(gpu);
  const ThreadWork per_thread = thread_work_of(work, tiling, weights);
  const double warps = tiling.threads / 32.0;
  const Grid grid{.blocks = static_cast<double>(tiling.parts * tiling.groups),
                  .threads = tiling.threads,
                  .resident_threads = resident_threads(registers_of(work, tiling)),
                  .bytes = static_cast<double>(work.images * work.channels) * static_cast<double>(work.steps) *
                           work.tensors * work.element_bytes * per_thread.traffic,
                  .copying = {.round_trips = 0.5},
                  .computing = {.shared_passes = weights["streaming.line_passes"] * warps * per_thread.lines,
                                .instructions = warps * per_thread.instructions,
                                .round_trips = weights["streaming.batch_trips"] * per_thread.batches},
                  .busy_warps = warps};
  return estimate_us(grid, gpu) + (work.backward ? adding_us(tiling.parts, work.channels * (work.taps + 1), gpu) : 0);
}

class Tilings {
 public:
  Tilings(const Workload& work, const Gpu& gpu) : work_(work), gpu_(gpu) {}

  void add_rows() {
    // A row that starts inside a vector reaches into one more.
    const i64 steps = work_.steps + (work_.aligned || !work_.writes_steps ? 0 : run_of(work_) - 1);
    const int fewest_threads = work_.images * steps < i64{256} * run_of(work_) ? 32 : 128;
    for (const int depth : {1, 2, 4}) {
      Tiling tiling{.rows = true, .depth = depth, .lenders = lenders_of(work_), .segment_steps = run_of(work_)};
      if (depth > 1 && registers_of(work_, tiling) > most_registers / 2) break;
      if (depth == 4 && (work_.backward || !work_.aligned)) break;
      for (tiling.threads = fewest_threads; tiling.threads <= most_threads; tiling.threads *= 2) {
        for (i64 batches = 1; batches <= 64; batches *= 2) {
          if (add(tiling, steps, depth * batches) <= 1) break;
        }
      }
    }
  }

  void add_columns() {
    // Narrower accesses than a word are a last resort.
    for (int channels = work_.channel_grain; channels >= 1; channels /= 2) {
      if (channels * work_.element_bytes < 4 && channels < work_.channel_grain && !tilings_.empty()) break;
      const auto lanes = static_cast<unsigned>(std::min<i64>(work_.channels / channels, 32));
      for (const int depth : {4, 8, 16}) {
        const Tiling tiling{
            .channels = channels, .depth = depth, .threads = 128, .lane_bits = std::countr_zero(std::bit_ceil(lanes))};
        const bool smallest = channels == 1 && depth == 4;
        if (!smallest && (depth * channels > 32 || registers_of(work_, tiling) > most_registers)) break;
        add_walks(tiling);
        // With no store to keep them ahead of, the assembler leaves only a few loads of a deeper batch in flight.
        if (!work_.writes_steps) break;
      }
    }
  }

  std::vector<Tiling> take() { return std::move(tilings_); }

 private:
  // A thread walks along part of an image, or along several whole ones.
  void add_walks(Tiling tiling) {
    const i64 whole = round_up(work_.steps + overrun_of(work_), tiling.depth);
    for (i64 walk = tiling.depth; walk <= 256; walk *= 2) {
      if (walk < i64{2} * (work_.taps - 1)) continue;
      tiling.segment_steps = std::min(walk, whole) - overrun_of(work_);
      const i64 segments = std::max<i64>(walk / whole, 1);
      add(tiling, work_.steps, segments);
      // A forward pass adds nothing up, so a block's threads may lie side by side across more than a warp.
      if (!work_.backward && work_.channels >= i64{128} * tiling.channels) {
        Tiling wide = tiling;
        wide.lane_bits = 7;
        add(wide, work_.steps, segments);
      }
    }
  }

  // Returns the number of parts.
  i64 add(Tiling tiling, i64 steps, i64 segments_per_thread) {
    tiling.segments_per_image = ceil_div(steps, tiling.segment_steps);
    tiling.groups = ceil_div(work_.channels, tiling.channels << tiling.lane_bits);
    const i64 segments = work_.images * tiling.segments_per_image;
    const i64 side_by_side = tiling.side_by_side();
    const i64 parts = std::min(ceil_div(segments, side_by_side * segments_per_thread), work_.most_parts);
    tiling.segments_per_part = round_up(ceil_div(segments, parts), side_by_side);
    tiling.parts = ceil_div(segments, tiling.segments_per_part);
    if (segments <= largest_count / 2 && tiling.parts * tiling.groups <= largest_count) {
      tiling.estimate_us = estimate_us(work_, tiling, gpu_);
      // Several requests may come out the same.
      if (std::ranges::find(tilings_, tiling) == tilings_.end()) tilings_.push_back(tiling);
    }
    return tiling.parts;
  }

  const Workload& work_;
  const Gpu& gpu_;
  std::vector<Tiling> tilings_;
};

// Of the kernels that suit a batch of so many images.
std::vector<Tiling> tilings_as_for(i64 images, const Workload& workload, const Gpu& gpu) {
  // A dilated filter's windows may be too long for any thread's registers.
  const bool rows = workload.rows && (workload.dilation == 1 || registers_of(workload, {.rows = true}) <= 255);
  const Workload phases = in_phases(workload);
  Tilings by_columns(phases, gpu), by_rows(workload, gpu);
  // A block of the rows kernels has one channel, so it is mostly idle if that has only a few runs.
  if (!rows || images * ceil_div(workload.steps, run_of(workload)) < 16) by_columns.add_columns();
  if (rows) by_rows.add_rows();
  std::vector<Tiling> tilings = by_columns.take();
  std::ranges::copy(by_rows.take(), std::back_inserter(tilings));
  std::ranges::stable_sort(tilings, {}, &Tiling::estimate_us);
  return tilings;
}

}  // namespace

std::vector<Tiling> tilings_for(const Workload& workload, const Gpu& gpu) {
  return tilings_as_for(workload.images, workload, gpu);
}

std::vector<Tiling> invariant_tilings_for(const Workload& workload, const Gpu& gpu) {
  Workload usual = workload;
  usual.images = 16;
  const std::vector<Tiling> best = tilings_for(usual, gpu);
  std::vector<Tiling> tilings = tilings_as_for(usual.images, workload, gpu);
  const auto kernel_of = [](const Tiling& tiling) { return std::tuple(tiling.rows, tiling.channels, tiling.depth); };
  std::erase_if(tilings, [&](const Tiling& tiling) { return best.empty() || kernel_of(tiling) != kernel_of(best[0]); });
  return tilings;
}

}  // namespace chanwise::streaming
