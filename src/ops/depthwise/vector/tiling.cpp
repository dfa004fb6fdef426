#include "ops/depthwise/vector/tiling.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "device/arithmetic.h"

namespace chanwise::depthwise::vector {
namespace {

constexpr double planned_threads = 16;
constexpr double least_task_cycles = 10'000;
constexpr i64 filter_bytes = 16 << 10;  // half a first-level cache
constexpr double cached_results = 1 << 17;
// Each tile that meets padding has a shape of its own, so this bounds the search where the padding is vast.
constexpr std::size_t most_shapes = 4096;

// The correlation for the `size` elements from `begin` of what tiles are cut from.
Term term_of(const CpuPlan& plan, int index, i64 begin, i64 size) {
  Axis axis = plan.axes[index];
  (plan.weight_gradient ? axis.taps : axis.output) = size;
  const i64 origin = begin * (plan.weight_gradient ? axis.dilation : axis.stride) - axis.pad;
  i64 first = ceil_div(origin, axis.spread);
  i64 end = floor_div(origin + (axis.output - 1) * axis.stride + (axis.taps - 1) * axis.dilation, axis.spread) + 1;
  if (axis.outside == Outside::zeros) {
    first = std::clamp<i64>(first, 0, axis.input);
    end = std::clamp(end, first, axis.input);
  }
  axis.input = end - first;
  axis.pad = first * axis.spread - origin;
  return {.axis = axis, .signal = first, .result = 0, .direction = 1};
}

// Appends the terms for the positions in the padding that a piece serves.
void add_folded_terms(const CpuPlan& plan, int index, Stretch& piece) {
  const i64 size = plan.extent(index);
  const auto [before, inside, after] = folds_of(plan.folded, size, -plan.before[index], size + plan.after[index]);
  for (const Fold& fold : {before, after}) {
    const i64 place = fold.source - piece.begin;  // of the fold's first position
    if (fold.direction == 0 && (place < 0 || place >= piece.size)) continue;
    const i64 entry = fold.direction == 0 ? 0 : fold.direction > 0 ? -place : place - piece.size + 1;
    const i64 first = std::max<i64>(entry, 0);
    const i64 end = fold.direction == 0 ? fold.size : std::min(entry + piece.size, fold.size);
    if (first >= end) continue;
    Term& term = piece.terms.emplace_back(term_of(plan, index, fold.begin + first, end - first));
    term.result = place + first * fold.direction;
    term.direction = fold.direction;
  }
}

// `size` must be a multiple of the spread, or the whole axis. It gives up beyond `most_shapes`.
std::vector<Stretch> cut(const CpuPlan& plan, int index, i64 size) {
  const Axis& axis = plan.axes[index];
  const i64 extent = plan.extent(index);
  const i64 pitch = plan.weight_gradient ? axis.dilation : axis.stride;
  const i64 reach = (plan.filter(index) - 1) * (plan.weight_gradient ? axis.stride : axis.dilation);
  // The elements between these two meet no padding, and serve none.
  const i64 folded = std::max(plan.before[index], plan.after[index]);
  const i64 margin = folded > 0 ? folded + 1 : 0;
  const i64 plain_begin = std::max(ceil_div(axis.pad, pitch), margin);
  const i64 plain_end =
      std::min(floor_div((axis.input - 1) * axis.spread + axis.pad - reach, pitch) + 1, extent - margin);

  std::vector<Stretch> stretches;
  for (i64 begin = 0; begin < extent && stretches.size() <= most_shapes; begin += stretches.back().count * size) {
    Stretch& stretch =
        stretches.emplace_back(Stretch{.begin = begin, .size = std::min(size, extent - begin), .count = 1});
    if (begin >= plain_begin) stretch.count = std::max<i64>((plain_end - begin) / size, 1);
    stretch.terms.push_back(term_of(plan, index, begin, stretch.size));
    if (folded > 0) add_folded_terms(plan, index, stretch);
  }
  return stretches;
}

// The share of an axis's pairs of result and tap that meet the signal, roughly.
double density_of(const Axis& axis) {
  const double window = static_cast<double>(std::min((axis.taps - 1) * axis.dilation, (axis.output - 1) * axis.stride));
  const auto signal = static_cast<double>(axis.input * axis.spread);
  const double span = static_cast<double>((axis.taps - 1) * axis.dilation + (axis.output - 1) * axis.stride + 1);
  const double lost = std::max(span - signal, 0.0) / 2;  // at each end
  const double area = (window + 1) * (span - window);
  return std::max(1 - lost * std::min(lost, window + 1) / area, 0.1) / static_cast<double>(axis.spread);
}

double kernel_cycles(const CpuPlan& plan, const Axis* const (&axes)[3], int inner) {
  constexpr double cycles_per_run = 5;
  constexpr double cycles_per_slid_product = 0.6;
  double cycles = plan.small ? cycles_per_slid_product : 1;
  for (int index = 0; index < 3; ++index) {
    const Axis& axis = *axes[index];
    const double taps = static_cast<double>(axis.taps) * density_of(axis);
    if (index != inner || plan.small) {
      cycles *= static_cast<double>(axis.output) * taps;
      continue;
    }
    const Phases phases = Phases::of(axis);
    const i64 strands = std::min(phases.results, axis.output);
    const auto blocks =
        static_cast<double>(strands * ceil_div(ceil_div(axis.output, strands), plan.kernels->largest_block));
    const auto size = static_cast<double>(axis.output) / blocks;
    // Two products a cycle, unless too few sums hide their latency or too few results share a tap's load.
    const double per_tap = std::max(size / 2, plan.weight_gradient ? 1.5 : 3.5);
    const auto runs = static_cast<double>(ceil_div(std::min(phases.taps, axis.taps), axis.spread));
    cycles *= blocks * (taps * per_tap + runs * cycles_per_run);
  }
  return cycles;
}

i64 lines_of_taps(const CpuPlan& plan, const Axis* const (&axes)[3], int inner) {
  auto lines = static_cast<double>(ceil_div(axes[inner]->output, plan.kernels->largest_block));
  for (int index = 0; index < 3; ++index) {
    if (index != inner)
      lines *= static_cast<double>(axes[index]->output * axes[index]->taps) * density_of(*axes[index]);
  }
  return static_cast<i64>(std::clamp(lines, 1.0, 1e15));
}

// It does not depend on the batch, because it sets the order of the sums.
int inner_axis_of(const CpuPlan& plan) {
  if (plan.small) return 2;
  // With regions, a block of results lies across the inner axis.
  if (plan.labels) return plan.axes[1].output < std::min<i64>(plan.axes[2].output, 4) ? 1 : 2;
  const Axis* const axes[3] = {&plan.axes[0], &plan.axes[1], &plan.axes[2]};
  int inner = 2;
  double least = 0.85 * kernel_cycles(plan, axes, inner);  // The last axis is the one that is contiguous.
  for (const int index : {1, 0}) {
    if (const double cycles = kernel_cycles(plan, axes, index); cycles < least) {
      inner = index;
      least = cycles;
    }
  }
  return inner;
}

double transfer_cycles(const CpuPlan& plan, const Role& role, const Point& sizes, bool whole_rows) {
  constexpr double cycles_per_row = 20;
  const i64 lanes = plan.kernels->lanes;
  const i64 length = whole_rows ? sizes[1] * sizes[2] : sizes[2];
  const bool transposes = role.strides.spatial[2] == 1 && length >= lanes;
  const i64 per_row = role.adjacent ? 2 * length : transposes ? 3 * round_up(length, lanes) : lanes * length;
  return static_cast<double>(sizes[0] * (whole_rows ? 1 : sizes[1])) * (static_cast<double>(per_row) + cycles_per_row);
}

// Sets the ranges and parts, and returns the cycles that are lost while the last tasks keep other threads waiting.
double divide_into_tasks(const CpuPlan& plan, Tiling& tiling) {
  const i64 vector_bytes = plan.kernels->vector_bytes;
  const i64 taps = plan.summands * plan.filter(0) * plan.filter(1) * plan.filter(2);
  tiling.ranges = tiling.groups;
  if (plan.channels_last()) {
    // A task takes whole cache lines of each pixel, and more while their filters stay in the first-level cache. A last
    // group that overlaps the one before must be in its task.
    const i64 least =
        std::max<i64>(cache_line / (size_of(plan.signal.dtype) * tiling.width), plan.units % tiling.width == 0 ? 1 : 2);
    tiling.ranges =
        std::min(ceil_div(tiling.groups * taps * vector_bytes, filter_bytes), std::max<i64>(tiling.groups / least, 1));
  }
  // Each part of a weight gradient has sums of its own to clear and add.
  const double tasks = std::min((plan.weight_gradient ? 4 : 16) * planned_threads, tiling.cycles / least_task_cycles);
  const auto parts = static_cast<i64>(std::ceil(tasks / static_cast<double>(tiling.ranges)));
  tiling.parts = std::max<i64>(std::min(parts, tiling.batches()), 1);
  if (plan.weight_gradient) tiling.cycles += static_cast<double>(4 * tiling.parts * tiling.groups * taps);
  const double threads = std::min(planned_threads, tiling.cycles / least_task_cycles);
  return threads / 4 * tiling.cycles / static_cast<double>(tiling.ranges * tiling.parts);
}

struct Candidate {
  Point sizes;
  Tiling tiling;
  double cost = std::numeric_limits<double>::infinity();
};

Candidate candidate_of(const CpuPlan& plan, int inner, int width, const Point& sizes) {
  constexpr double cycles_per_tile = 200;
  Tiling tiling{.width = width, .copies = plan.kernels->lanes / width, .groups = ceil_div(plan.units, width)};
  const i64 images = tiling.copies == 1 ? 1 : plan.images;
  tiling.rounds = tiling.copies == 1 ? plan.images : 1;
  for (int index = 0; index < 3; ++index) tiling.stretches[index] = cut(plan, index, sizes[index]);
  if (tiling.stretches[0].size() * tiling.stretches[1].size() * tiling.stretches[2].size() > most_shapes) return {};

  const auto add_shape = [&](Shape shape) {
    const Axis* axes[3];
    Point signal{};
    Point tiled{};
    for (int index = 0; index < 3; ++index) {
      const Stretch& stretch = tiling.stretches[index][shape.stretches[index]];
      shape.tiles *= stretch.count;
      axes[index] = &stretch.terms.front().axis;
      tiled[index] = stretch.size;
      for (const Term& term : stretch.terms) signal[index] = std::max(signal[index], term.axis.input);
    }
    shape.lines_of_taps = lines_of_taps(plan, axes, inner);
    const i64 batches = ceil_div(shape.tiles, tiling.copies);
    const bool whole_rows = tiled[2] == plan.extent(2);
    const double cycles = kernel_cycles(plan, axes, inner) + transfer_cycles(plan, plan.signal, signal, whole_rows) +
                          transfer_cycles(plan, plan.tiled, tiled, whole_rows) + cycles_per_tile;
    tiling.cycles += cycles * static_cast<double>(batches * tiling.rounds * tiling.groups * plan.summands);
    tiling.batches_per_round += batches;
    tiling.signal_vectors = std::max(tiling.signal_vectors, signal[0] * signal[1] * (signal[2] + 1));
    tiling.tiled_vectors = std::max(tiling.tiled_vectors, packed_vectors(tiled));
    tiling.shapes.push_back(shape);
  };
  for (int deep = 0; deep < std::ssize(tiling.stretches[0]); ++deep) {
    for (int high = 0; high < std::ssize(tiling.stretches[1]); ++high) {
      for (int wide = 0; wide < std::ssize(tiling.stretches[2]); ++wide) {
        add_shape({.stretches = {deep, high, wide}, .tiles = images, .first_batch = tiling.batches_per_round});
      }
    }
  }

  const double waiting = divide_into_tasks(plan, tiling);
  // How many vectors of one group a tile may have before it costs more: what the second-level cache holds with ease,
  // which is less of an operand's own cache lines, as they fall into fewer of its sets.
  const double budget = plan.sweeps_pixels()   ? 8192.0 / static_cast<double>(tiling.groups_per_range())
                        : plan.signal.in_place ? 2048
                                               : 4096;
  const auto vectors = static_cast<double>(tiling.signal_vectors + tiling.tiled_vectors);
  const double cost = (tiling.cycles + waiting) * std::pow(std::max(vectors / budget, 1.0), 0.25);
  return {.sizes = sizes, .tiling = std::move(tiling), .cost = cost};
}

// Halves the tile again and again, each time on the axis where that costs least.
Candidate best_for(const CpuPlan& plan, int inner, int width) {
  Candidate best = candidate_of(plan, inner, width, {plan.extent(0), plan.extent(1), plan.extent(2)});
  for (Point sizes = best.sizes;;) {
    Candidate next;
    for (int index = 0; index < 3; ++index) {
      Point halved = sizes;
      halved[index] = round_up(ceil_div(sizes[index], 2), plan.axes[index].spread);
      if (halved[index] >= sizes[index]) continue;
      Candidate candidate = candidate_of(plan, inner, width, halved);
      if (candidate.cost < next.cost) next = std::move(candidate);
    }
    // Several copies gain nothing until tiles are small enough to be alike, so that search goes on for longer.
    if (next.cost >= (best.tiling.copies > 1 ? 1.5 : 1) * best.cost) return best;
    sizes = next.sizes;
    if (next.cost < best.cost) best = std::move(next);
  }
}

}  // namespace

Tiling tiling_of(const CpuPlan& plan) {
  const int lanes = plan.kernels->lanes;
  const int inner = inner_axis_of(plan);
  Candidate best = best_for(plan, inner, lanes);
  // Narrower groups must divide the units. They are worth a try if wide ones leave an eighth of the lanes idle.
  if (!plan.channels_last() && 8 * plan.units < 7 * round_up(plan.units, lanes)) {
    for (int width = lanes / 2; width > 0; --width) {
      if (plan.units % width != 0) continue;
      Candidate candidate = best_for(plan, inner, width);
      if (candidate.cost < best.cost) best = std::move(candidate);
      if (lanes % width == 0) break;
    }
  }

  Tiling& tiling = best.tiling;
  // The kernels that slide fetch for themselves, and a small problem is in the cache already.
  const double results = static_cast<double>(plan.images * plan.units) *
                         static_cast<double>(plan.extent(0) * plan.extent(1) * plan.extent(2));
  tiling.looks_ahead = !plan.small && !plan.labels && results > cached_results;
  std::rotate(tiling.order + inner, tiling.order + inner + 1, tiling.order + 3);
  return std::move(tiling);
}

Batch batch_of(const CpuPlan& plan, const Tiling& tiling, i64 index) {
  const i64 round = index / tiling.batches_per_round;
  index %= tiling.batches_per_round;
  const Shape& shape = std::ranges::upper_bound(tiling.shapes, index, {}, &Shape::first_batch)[-1];
  Batch batch;
  batch.lines_of_taps = shape.lines_of_taps;
  for (int axis = 0; axis < 3; ++axis) {
    batch.stretches[axis] = &tiling.stretches[axis][shape.stretches[axis]];
    batch.begin[axis] = batch.stretches[axis]->begin;
    batch.sizes[axis] = batch.stretches[axis]->size;
  }
  const i64 first = (index - shape.first_batch) * tiling.copies;
  batch.copies = static_cast<int>(std::min<i64>(tiling.copies, shape.tiles - first));
  for (int copy = 0; copy < batch.copies; ++copy) {
    i64 rest = first + copy;
    for (int axis = 2; axis >= 0; rest /= batch.stretches[axis--]->count) {
      const Axis& whole = plan.axes[axis];
      batch.shifts[copy][axis] = rest % batch.stretches[axis]->count * batch.sizes[axis];
      batch.signal_shifts[copy][axis] =
          batch.shifts[copy][axis] * (plan.weight_gradient ? whole.dilation : whole.stride) / whole.spread;
    }
    batch.images[copy] = round + rest;
  }
  return batch;
}

void add_sweeps(const CpuPlan& plan, Tiling& tiling) {
  for (int index = 0; index < 3; ++index) {
    const auto sweep_of = [&](const Axis& axis) {
      return index == tiling.order[2] ? SweepPlan::blocks(axis, plan.kernels->largest_block)
                                      : SweepPlan::meetings(axis);
    };
    const auto sliding_sweep_of = [&](const Axis& axis) {
      const Axis forward = plan.weight_gradient ? exchanged(axis) : axis;
      return index == 0 ? SweepPlan::meetings(forward) : SweepPlan::spans(forward);
    };
    for (Stretch& stretch : tiling.stretches[index]) {
      for (Term& term : stretch.terms) {
        term.sweep = plan.labels  ? SweepPlan::meetings(term.axis)
                     : plan.small ? sliding_sweep_of(term.axis)
                                  : sweep_of(term.axis);
      }
      if (plan.weight_gradient && plan.bias) stretch.sum = sweep_of({.input = stretch.size, .taps = stretch.size});
    }
  }
}

}  // namespace chanwise::depthwise::vector
