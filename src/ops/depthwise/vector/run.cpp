#include "ops/depthwise/vector/run.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/element.h"
#include "device/arithmetic.h"
#include "runtime/cpu/threads.h"

namespace chanwise::depthwise::vector {
namespace {

constexpr Point origin{0, 0, 0};
constexpr Point single{1, 1, 1};

Point filter_of(const CpuPlan& plan) { return {plan.filter(0), plan.filter(1), plan.filter(2)}; }

// A group's filters, in int8 its scales, and then its bias; or their gradients.
i64 group_vectors(const CpuPlan& plan) { return plan.summands * packed_vectors(filter_of(plan)) + 1 + plan.quantized; }

// The first of `count` things in share `index` of `shares` even ones.
i64 share_begin(i64 count, i64 index, i64 shares) { return count / shares * index + count % shares * index / shares; }

// A thread's packed tiles. Labels lie in a second such area.
i64 tile_vectors(const CpuPlan& plan, const Tiling& tiling) {
  return tiling.signal_vectors + (1 + plan.full_bias + plan.residual) * tiling.tiled_vectors;
}

// One thread's state. For each group of a task's range and each batch of its part, it packs what the kernel cannot
// read in place, correlates, and unpacks.
class Worker {
 public:
  Worker(const CpuPlan& plan, const Tiling& tiling, const Operands& operands)
      : plan_(plan),
        tiling_(tiling),
        kernels_(*plan.kernels),
        filter_(filter_of(plan)),
        group_bytes_(group_vectors(plan) * kernels_.vector_bytes),
        signal_(lanes_for(plan.signal, operands)),
        tiled_(lanes_for(plan.tiled, operands)),
        weight_(lanes_for(plan.weight, operands)),
        biases_(lanes_for(plan.biases, operands)),
        residuals_(lanes_for(plan.residuals, operands)),
        signal_labels_(lanes_for(plan.signal_labels, operands)),
        tiled_labels_(lanes_for(plan.tiled_labels, operands)),
        weight_scales_(static_cast<const float*>(operands[weight_scales_slot])) {
    thread_local cpu::Scratch scratch;
    groups_ = scratch.reserve(scratch_bytes(plan, tiling));
    packed_signal_ = groups_ + tiling.groups_per_range() * group_bytes_;
    packed_tiled_ = packed_signal_ + tiling.signal_vectors * kernels_.vector_bytes;
    correlation_.any_order = plan.weight_gradient;
    correlation_.ahead = &ahead_;
    correlation_.group_step = group_bytes_;
    correlation_.label_distance = tile_vectors(plan, tiling) * kernels_.vector_bytes;
    correlation_.labelled_taps = plan.weight_gradient;
  }

  void filter(i64 task) {
    if (enter_range(task / tiling_.parts)) {
      for (i64 group = first_group_; group < end_group_; ++group) pack_filters(group);
    }
    for_each_tile(task % tiling_.parts, [&](i64 group) { filter_tile(group); });
  }

  // If there is more than one part, it leaves its sums in `partial`: by group, then by part.
  void differentiate(i64 task, std::byte* partial) {
    enter_range(task / tiling_.parts);
    std::memset(groups_, 0, (end_group_ - first_group_) * group_bytes_);
    for_each_tile(task % tiling_.parts, [&](i64 group) { differentiate_tile(group); });
    for (i64 group = first_group_; group < end_group_; ++group) {
      if (tiling_.parts == 1) {
        store_gradients(group, memory_of(group));
      } else {
        std::memcpy(partial + (group * tiling_.parts + task % tiling_.parts) * group_bytes_, memory_of(group),
                    group_bytes_);
      }
    }
  }

  // `sums` holds all parts of the group.
  void store_gradients(i64 group, std::byte* sums) {
    kernels_.total(sums, group_vectors(plan_), tiling_.parts, tiling_.width);
    const i64 first = first_unit(group);
    const auto count = static_cast<int>((group + 1 < tiling_.groups ? first_unit(group + 1) : plan_.units) - first);
    weight_.set(count, [&](int lane) { return (first + lane) * plan_.weight.strides.channel; });
    weight_.unpack(origin, filter_, packed_grid(kernels_, sums, filter_));
    if (!plan_.bias) return;
    biases_.set(count, [&](int lane) { return (first + lane) * plan_.biases.strides.channel; });
    biases_.unpack(origin, single, bias_in(sums));
  }

 private:
  [[nodiscard]] Lanes lanes_for(const Role& role, const Operands& operands) const {
    return {kernels_, operands[role.slot], role.dtype, role.strides.spatial};
  }

  // Returns whether the range is another than before.
  bool enter_range(i64 range) {
    end_group_ = share_begin(tiling_.groups, range + 1, tiling_.ranges);
    const i64 first = share_begin(tiling_.groups, range, tiling_.ranges);
    return std::exchange(first_group_, first) != first;
  }

  // Adjacent lanes move as whole vectors, so there the last group overlaps the one before rather than being short.
  [[nodiscard]] i64 first_unit(i64 group) const {
    return plan_.channels_last() ? std::min(group * tiling_.width, plan_.units - tiling_.width) : group * tiling_.width;
  }

  [[nodiscard]] std::byte* memory_of(i64 group) const { return groups_ + (group - first_group_) * group_bytes_; }
  [[nodiscard]] Grid bias_in(std::byte* memory) const {
    return packed_grid(kernels_, memory + group_bytes_ - kernels_.vector_bytes, single);
  }
  [[nodiscard]] Grid filter_in(std::byte* memory, i64 summand) const {
    return packed_grid(kernels_, memory + summand * packed_vectors(filter_) * kernels_.vector_bytes, filter_);
  }
  [[nodiscard]] Grid as_read(Grid filter) const {
    if (!plan_.mirrored) return filter;
    filter = moved(filter, {filter_[0] - 1, filter_[1] - 1, filter_[2] - 1});
    for (i64& step : filter.steps) step = -step;
    return filter;
  }

  // Points the lanes at a group's channels, for each of `copies` offsets.
  void aim(Lanes& lanes, const Role& role, i64 group, i64 summand, int copies, auto offset_of_copy) const {
    const i64 first = first_unit(group);
    if (role.adjacent) return lanes.set_adjacent(offset_of_copy(0) + first);
    const auto width = static_cast<int>(std::min<i64>(tiling_.width, plan_.units - first));
    i64 offsets[most_lanes];
    for (int lane = 0; lane < width; ++lane) {
      const i64 filter = (first + lane) * plan_.summands + summand;
      offsets[lane] = (role.sharers == 1 ? filter : filter / role.sharers) * role.strides.channel;
    }
    for (int copy = copies - 1; copy >= 0; --copy) {
      const i64 offset = offset_of_copy(copy);
      for (int lane = 0; lane < width; ++lane) offsets[copy * width + lane] = offsets[lane] + offset;
    }
    lanes.set(copies * width, [&](int lane) { return offsets[lane]; });
  }

  // The same for the tiles of a batch.
  void aim(Lanes& lanes, const Role& role, const Batch& batch, i64 group, i64 summand = 0) const {
    aim(lanes, role, group, summand, batch.copies, [&](int copy) {
      const bool is_signal = &role == &plan_.signal || &role == &plan_.signal_labels;
      const Point& shift = is_signal ? batch.signal_shifts[copy] : batch.shifts[copy];
      return batch.images[copy] * role.strides.image + dot(shift, role.strides.spatial);
    });
  }

  [[nodiscard]] std::byte* scales_of(i64 group) const { return bias_in(memory_of(group)).data - kernels_.vector_bytes; }

  void pack_scales(i64 group) {
    const i64 first = first_unit(group), width = std::min<i64>(tiling_.width, plan_.units - first);
    for (int lane = 0; lane < kernels_.lanes; ++lane) {
      const float own = plan_.has_weight_scales ? weight_scales_[(first + lane % width) * plan_.scale_stride] : 1;
      write_element(kernels_.dtype, scales_of(group), lane, plan_.epilogue.alpha * own);
    }
  }

  void pack_filters(i64 group) {
    const auto nowhere = [](int /*copy*/) { return i64{0}; };
    for (i64 summand = 0; summand < plan_.summands; ++summand) {
      aim(weight_, plan_.weight, group, summand, tiling_.copies, nowhere);
      weight_.pack(origin, filter_, filter_in(memory_of(group), summand));
    }
    if (plan_.quantized) pack_scales(group);
    if (!plan_.bias || plan_.full_bias) return;
    aim(biases_, plan_.biases, group, 0, tiling_.copies, nowhere);
    biases_.pack(origin, single, bias_in(memory_of(group)));
  }

  void for_each_tile(i64 part, auto visit) {
    const i64 end = share_begin(tiling_.batches(), part + 1, tiling_.parts);
    for (i64 batch = share_begin(tiling_.batches(), part, tiling_.parts); batch < end; ++batch) {
      batch_ = batch_of(plan_, tiling_, batch);
      i64 group = first_group_;
      if (plan_.sweeps_pixels()) {
        correlation_.groups = std::min(end_group_, plan_.units / tiling_.width) - group;
        visit(group);
        group += std::exchange(correlation_.groups, 1);
      }
      for (; group < end_group_; ++group) {
        if (tiling_.looks_ahead) look_past(batch, group);
        visit(group);
      }
    }
  }

  // Has the kernel fetch the tile that follows this one. A thread's next task most often follows its present one.
  void look_past(i64 batch, i64 group) {
    const bool same_batch = group + 1 < end_group_;
    const bool same_range = same_batch || batch + 1 < tiling_.batches();
    const i64 next_group = same_batch || !same_range ? group + 1 : first_group_;
    lines_.clear();
    i64 count = 0;
    if (next_group < tiling_.groups) {
      const Batch next = same_batch ? batch_ : batch_of(plan_, tiling_, same_range ? batch + 1 : 0);
      const Term* terms[3];
      for (int axis = 0; axis < 3; ++axis) terms[axis] = &next.stretches[axis]->terms.front();
      aim(signal_, plan_.signal, next, next_group);
      aim(tiled_, plan_.tiled, next, next_group);
      count = signal_.list_lines({terms[0]->signal, terms[1]->signal, terms[2]->signal},
                                 {terms[0]->axis.input, terms[1]->axis.input, terms[2]->axis.input}, lines_);
      count += tiled_.list_lines(next.begin, next.sizes, lines_);
    }
    ahead_ = {lines_.data(), lines_.data() + lines_.size(), ceil_div(count, batch_.lines_of_taps)};
  }

  [[nodiscard]] Grid labels_of(Grid packed) const {
    packed.data += correlation_.label_distance;
    return packed;
  }

  // Packs the labels of the batch's tiles, and readies those of the signal.
  void take_labels(i64 group) {
    if (!plan_.labels) return;
    aim(signal_labels_, plan_.signal_labels, batch_, group);
    aim(tiled_labels_, plan_.tiled_labels, batch_, group);
    tiled_labels_.pack(batch_.begin, batch_.sizes, labels_of(packed_grid(kernels_, packed_tiled_, batch_.sizes)));
  }

  Grid signal_of(const Term* const (&terms)[3]) {
    const Point first{terms[0]->signal, terms[1]->signal, terms[2]->signal};
    if (plan_.signal.in_place) return signal_.in_place(first);
    const Point sizes{terms[0]->axis.input, terms[1]->axis.input, terms[2]->axis.input};
    const Grid packed = packed_grid(kernels_, packed_signal_, sizes);
    const Outside outside = plan_.axes[2].outside;
    if (outside == Outside::zeros) {
      signal_.pack(first, sizes, packed);
      if (plan_.labels) signal_labels_.pack(first, sizes, labels_of(packed));
      return packed;
    }
    const auto folds = [&](int axis) {
      return folds_of(outside, plan_.axes[axis].input, first[axis], first[axis] + sizes[axis]);
    };
    for (const Fold& deep : folds(0)) {
      for (const Fold& high : folds(1)) {
        for (const Fold& wide : folds(2)) {
          signal_.pack({deep.source, high.source, wide.source}, {deep.size, high.size, wide.size},
                       moved(packed, {deep.begin - first[0], high.begin - first[1], wide.begin - first[2]}),
                       {deep.direction, high.direction, wide.direction});
        }
      }
    }
    return packed;
  }

  void correlate(void (*kernel)(const Correlation&), const SweepPlan* const (&sweeps)[3], const Grid& taps,
                 const Grid& signal, const Grid& result) {
    correlation_.taps.data = taps.data;
    correlation_.signal.data = signal.data;
    correlation_.result.data = result.data;
    for (int place = 0; place < 3; ++place) {
      const int axis = tiling_.order[place];
      correlation_.sweeps[place] = sweeps[axis]->get();
      correlation_.taps.steps[place] = taps.steps[axis];
      correlation_.signal.steps[place] = signal.steps[axis];
      correlation_.result.steps[place] = result.steps[axis];
    }
    kernel(correlation_);
  }

  // After the first term, the others add to the result.
  void correlate_terms(const Grid& taps, const Grid& result) {
    const auto kernel = plan_.labels            ? kernels_.correlate_regions
                        : !plan_.small          ? kernels_.correlate
                        : plan_.weight_gradient ? kernels_.slide_gradient
                                                : kernels_.slide;
    for (const Term& deep : batch_.stretches[0]->terms) {
      for (const Term& high : batch_.stretches[1]->terms) {
        for (const Term& wide : batch_.stretches[2]->terms) {
          const Term* const terms[3] = {&deep, &high, &wide};
          Grid to = moved(result, {deep.result, high.result, wide.result});
          for (int axis = 0; axis < 3; ++axis) to.steps[axis] *= terms[axis]->direction;
          correlate(kernel, {&deep.sweep, &high.sweep, &wide.sweep}, taps, signal_of(terms), to);
          correlation_.add = true;
          correlation_.start = nullptr;
        }
      }
    }
  }

  // Packs the batch's tiles of an operand that has the shape of `tiled`, into the scratch tile of this number.
  Grid pack_tile(Lanes& lanes, const Role& role, i64 group, int tile) {
    const Grid packed =
        packed_grid(kernels_, packed_tiled_ + tile * tiling_.tiled_vectors * kernels_.vector_bytes, batch_.sizes);
    aim(lanes, role, batch_, group);
    lanes.pack(batch_.begin, batch_.sizes, packed);
    return packed;
  }

  void filter_tile(i64 group) {
    take_labels(group);
    aim(tiled_, plan_.tiled, batch_, group);
    const Grid result =
        plan_.tiled.in_place ? tiled_.in_place(batch_.begin) : packed_grid(kernels_, packed_tiled_, batch_.sizes);
    const std::byte* const bias = plan_.bias ? bias_in(memory_of(group)).data : nullptr;
    correlation_.add = false;
    correlation_.start = plan_.fused ? nullptr : bias;
    for (i64 summand = 0; summand < plan_.summands; ++summand) {
      aim(signal_, plan_.signal, batch_, group, summand);
      correlate_terms(as_read(filter_in(memory_of(group), summand)), result);
    }
    if (plan_.fused) {
      kernels_.finish({.epilogue = plan_.epilogue,
                       .sums = result.data,
                       .count = packed_vectors(batch_.sizes),
                       .bias = plan_.full_bias ? pack_tile(biases_, plan_.biases, group, 1).data : bias,
                       .full_bias = plan_.full_bias,
                       .residual = plan_.residual
                                       ? pack_tile(residuals_, plan_.residuals, group, 1 + plan_.full_bias).data
                                       : nullptr,
                       .scales = plan_.quantized ? scales_of(group) : nullptr,
                       .step = plan_.step});
    }
    if (!plan_.tiled.in_place) tiled_.unpack(batch_.begin, batch_.sizes, result);
  }

  void differentiate_tile(i64 group) {
    take_labels(group);
    aim(signal_, plan_.signal, batch_, group);
    if (plan_.tiled.in_place) aim(tiled_, plan_.tiled, batch_, group);
    Grid gradient = plan_.tiled.in_place ? tiled_.in_place(batch_.begin) : pack_tile(tiled_, plan_.tiled, group, 0);
    correlation_.add = true;
    correlate_terms(gradient, as_read(filter_in(memory_of(group), 0)));
    for (i64 next = 0; plan_.bias && next < correlation_.groups; ++next, gradient.data += kernels_.vector_bytes) {
      correlate(kernels_.correlate, {&batch_.stretches[0]->sum, &batch_.stretches[1]->sum, &batch_.stretches[2]->sum},
                gradient, ones(kernels_), bias_in(memory_of(group + next)));
    }
  }

  const CpuPlan& plan_;
  const Tiling& tiling_;
  const Kernels& kernels_;
  const Point filter_;
  const i64 group_bytes_;
  Lanes signal_, tiled_, weight_, biases_, residuals_, signal_labels_, tiled_labels_;
  const float* weight_scales_;
  std::byte* groups_;
  std::byte* packed_signal_;
  std::byte* packed_tiled_;
  Correlation correlation_;

  // The present range.
  i64 first_group_ = -1;
  i64 end_group_ = -1;

  Batch batch_;
  std::vector<CacheLines> lines_;
  Lookahead ahead_;
};

}  // namespace

i64 scratch_bytes(const CpuPlan& plan, const Tiling& tiling) {
  return (tiling.groups_per_range() * group_vectors(plan) + (plan.labels ? 2 : 1) * tile_vectors(plan, tiling)) *
         plan.kernels->vector_bytes;
}

void run(const CpuPlan& plan, const Tiling& tiling, const Operands& operands) {
  const auto for_each_task = [&](i64 count, double cycles, auto visit) {
    cpu::share_out(count, cycles, [&](cpu::Tasks& tasks) {
      Worker worker(plan, tiling, operands);
      while (const auto task = tasks.next()) visit(worker, *task);
    });
  };
  const i64 tasks = tiling.ranges * tiling.parts;
  if (!plan.weight_gradient)
    return for_each_task(tasks, tiling.cycles, [](Worker& worker, i64 task) { worker.filter(task); });

  thread_local cpu::Scratch scratch;
  const i64 vectors = tiling.parts > 1 ? tiling.parts * group_vectors(plan) : 0;  // per group
  std::byte* const partial = scratch.reserve(tiling.groups * vectors * plan.kernels->vector_bytes);
  for_each_task(tasks, tiling.cycles, [&](Worker& worker, i64 task) { worker.differentiate(task, partial); });
  if (tiling.parts == 1) return;
  constexpr double cycles_per_vector = 10;  // from another core's cache
  for_each_task(tiling.groups, static_cast<double>(tiling.groups * vectors) * cycles_per_vector,
                [&](Worker& worker, i64 group) {
                  worker.store_gradients(group, partial + group * vectors * plan.kernels->vector_bytes);
                });
}

}  // namespace chanwise::depthwise::vector
