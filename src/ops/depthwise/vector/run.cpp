#include "ops/depthwise/vector/run.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/element.h"
#include "runtime/cpu/threads.h"

namespace chanwise::depthwise::vector {
namespace {

constexpr Point origin{0, 0, 0};
constexpr Point single{1, 1, 1};

Point filter_of(const Job& job) { return {job.filter(0), job.filter(1), job.filter(2)}; }

// A group's filters, in int8 its scales, and then its bias; or their gradients.
i64 group_vectors(const Job& job) { return job.summands * packed_vectors(filter_of(job)) + 1 + job.quantized; }

// The first of `count` things in share `index` of `shares` even ones.
i64 share_begin(i64 count, i64 index, i64 shares) { return count / shares * index + count % shares * index / shares; }

// A thread's packed tiles. Labels lie in a second such area.
i64 tile_vectors(const Job& job, const Tiling& tiling) {
  return tiling.signal_vectors + (1 + job.full_bias + job.residual) * tiling.tiled_vectors;
}

// One thread's state. For each group of a task's range and each batch of its part, it packs what the kernel cannot
// read in place, correlates, and unpacks.
class Worker {
 public:
  Worker(const Job& job, const Tiling& tiling, const Operands& operands)
      : job_(job),
        tiling_(tiling),
        kernels_(*job.kernels),
        filter_(filter_of(job)),
        group_bytes_(group_vectors(job) * kernels_.vector_bytes),
        signal_(lanes_for(job.signal, operands)),
        tiled_(lanes_for(job.tiled, operands)),
        weight_(lanes_for(job.weight, operands)),
        biases_(lanes_for(job.biases, operands)),
        residuals_(lanes_for(job.residuals, operands)),
        signal_labels_(lanes_for(job.signal_labels, operands)),
        tiled_labels_(lanes_for(job.tiled_labels, operands)),
        weight_scales_(static_cast<const float*>(operands[weight_scales_slot])) {
    thread_local cpu::Scratch scratch;
    groups_ = scratch.reserve(scratch_bytes(job, tiling));
    packed_signal_ = groups_ + tiling.groups_per_range() * group_bytes_;
    packed_tiled_ = packed_signal_ + tiling.signal_vectors * kernels_.vector_bytes;
    correlation_.any_order = job.weight_gradient;
    correlation_.group_step = group_bytes_;
    correlation_.label_distance = tile_vectors(job, tiling) * kernels_.vector_bytes;
    correlation_.labelled_taps = job.weight_gradient;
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
    kernels_.total(sums, group_vectors(job_), tiling_.parts, tiling_.width);
    const i64 first = first_unit(group);
    const auto count = static_cast<int>((group + 1 < tiling_.groups ? first_unit(group + 1) : job_.units) - first);
    weight_.set(count, [&](int lane) { return (first + lane) * job_.weight.strides.channel; });
    weight_.unpack(origin, filter_, packed_grid(kernels_, sums, filter_));
    if (!job_.bias) return;
    biases_.set(count, [&](int lane) { return (first + lane) * job_.biases.strides.channel; });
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
    return job_.channels_last() ? std::min(group * tiling_.width, job_.units - tiling_.width) : group * tiling_.width;
  }

  [[nodiscard]] std::byte* memory_of(i64 group) const { return groups_ + (group - first_group_) * group_bytes_; }
  [[nodiscard]] Grid bias_in(std::byte* memory) const {
    return packed_grid(kernels_, memory + group_bytes_ - kernels_.vector_bytes, single);
  }
  [[nodiscard]] Grid filter_in(std::byte* memory, i64 summand) const {
    return packed_grid(kernels_, memory + summand * packed_vectors(filter_) * kernels_.vector_bytes, filter_);
  }
  [[nodiscard]] Grid as_read(Grid filter) const {
    if (!job_.mirrored) return filter;
    filter = moved(filter, {filter_[0] - 1, filter_[1] - 1, filter_[2] - 1});
    for (i64& step : filter.steps) step = -step;
    return filter;
  }

  // Points the lanes at a group's channels, for each of `copies` offsets.
  void aim(Lanes& lanes, const Role& role, i64 group, i64 summand, int copies, auto offset_of_copy) const {
    const i64 first = first_unit(group);
    if (role.adjacent) return lanes.set_adjacent(offset_of_copy(0) + first);
    const auto width = static_cast<int>(std::min<i64>(tiling_.width, job_.units - first));
    i64 offsets[most_lanes];
    for (int lane = 0; lane < width; ++lane) {
      const i64 filter = (first + lane) * job_.summands + summand;
      offsets[lane] = (role.sharers == 1 ? filter : filter / role.sharers) * role.strides.channel;
    }
    for (int copy = copies - 1; copy >= 0; --copy) {
      const i64 offset = offset_of_copy(copy);
      for (int lane = 0; lane < width; ++lane) offsets[copy * width + lane] = offsets[lane] + offset;
    }
    lanes.set(copies * width, [&](int lane) { return offsets[lane]; });
  }

  // The same for the tiles of the present batch.
  void aim(Lanes& lanes, const Role& role, i64 group, i64 summand = 0) const {
    aim(lanes, role, group, summand, copies_, [&](int copy) {
      const Point& shift = &role == &job_.signal || &role == &job_.signal_labels ? signal_shifts_[copy] : shifts_[copy];
      return images_[copy] * role.strides.image + dot(shift, role.strides.spatial);
    });
  }

  [[nodiscard]] std::byte* scales_of(i64 group) const { return bias_in(memory_of(group)).data - kernels_.vector_bytes; }

  void pack_scales(i64 group) {
    const i64 first = first_unit(group), width = std::min<i64>(tiling_.width, job_.units - first);
    for (int lane = 0; lane < kernels_.lanes; ++lane) {
      const float own = job_.has_weight_scales ? weight_scales_[(first + lane % width) * job_.scale_stride] : 1;
      write_element(kernels_.dtype, scales_of(group), lane, job_.epilogue.alpha * own);
    }
  }

  void pack_filters(i64 group) {
    const auto nowhere = [](int /*copy*/) { return i64{0}; };
    for (i64 summand = 0; summand < job_.summands; ++summand) {
      aim(weight_, job_.weight, group, summand, tiling_.copies, nowhere);
      weight_.pack(origin, filter_, filter_in(memory_of(group), summand));
    }
    if (job_.quantized) pack_scales(group);
    if (!job_.bias || job_.full_bias) return;
    aim(biases_, job_.biases, group, 0, tiling_.copies, nowhere);
    biases_.pack(origin, single, bias_in(memory_of(group)));
  }

  void enter_batch(i64 batch) {
    const i64 round = batch / tiling_.batches_per_round;
    batch %= tiling_.batches_per_round;
    const Shape& shape = std::ranges::upper_bound(tiling_.shapes, batch, {}, &Shape::first_batch)[-1];
    for (int axis = 0; axis < 3; ++axis) {
      stretches_[axis] = &tiling_.stretches[axis][shape.stretches[axis]];
      begin_[axis] = stretches_[axis]->begin;
      sizes_[axis] = stretches_[axis]->size;
    }
    const i64 first = (batch - shape.first_batch) * tiling_.copies;
    copies_ = static_cast<int>(std::min<i64>(tiling_.copies, shape.tiles - first));
    for (int copy = 0; copy < copies_; ++copy) {
      i64 rest = first + copy;
      for (int axis = 2; axis >= 0; rest /= stretches_[axis--]->count) {
        const Axis& whole = job_.axes[axis];
        shifts_[copy][axis] = rest % stretches_[axis]->count * sizes_[axis];
        signal_shifts_[copy][axis] =
            shifts_[copy][axis] * (job_.weight_gradient ? whole.dilation : whole.stride) / whole.spread;
      }
      images_[copy] = round + rest;
    }
  }

  void for_each_tile(i64 part, auto visit) {
    const i64 end = share_begin(tiling_.batches(), part + 1, tiling_.parts);
    for (i64 batch = share_begin(tiling_.batches(), part, tiling_.parts); batch < end; ++batch) {
      enter_batch(batch);
      i64 group = first_group_;
      if (job_.sweeps_pixels()) {
        correlation_.groups = std::min(end_group_, job_.units / tiling_.width) - group;
        visit(group);
        group += std::exchange(correlation_.groups, 1);
      }
      for (; group < end_group_; ++group) visit(group);
    }
  }

  [[nodiscard]] Grid labels_of(Grid packed) const {
    packed.data += correlation_.label_distance;
    return packed;
  }

  // Packs the labels of the batch's tiles, and readies those of the signal.
  void take_labels(i64 group) {
    if (!job_.labels) return;
    aim(signal_labels_, job_.signal_labels, group);
    aim(tiled_labels_, job_.tiled_labels, group);
    tiled_labels_.pack(begin_, sizes_, labels_of(packed_grid(kernels_, packed_tiled_, sizes_)));
  }

  Grid signal_of(const Term* const (&terms)[3]) {
    const Point first{terms[0]->signal, terms[1]->signal, terms[2]->signal};
    if (job_.signal.in_place) return signal_.in_place(first);
    const Point sizes{terms[0]->axis.input, terms[1]->axis.input, terms[2]->axis.input};
    const Grid packed = packed_grid(kernels_, packed_signal_, sizes);
    const Outside outside = job_.axes[2].outside;
    if (outside == Outside::zeros) {
      signal_.pack(first, sizes, packed);
      if (job_.labels) signal_labels_.pack(first, sizes, labels_of(packed));
      return packed;
    }
    const auto folds = [&](int axis) {
      return folds_of(outside, job_.axes[axis].input, first[axis], first[axis] + sizes[axis]);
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
    const auto kernel = job_.labels            ? kernels_.correlate_regions
                        : !job_.small          ? kernels_.correlate
                        : job_.weight_gradient ? kernels_.slide_gradient
                                               : kernels_.slide;
    for (const Term& deep : stretches_[0]->terms) {
      for (const Term& high : stretches_[1]->terms) {
        for (const Term& wide : stretches_[2]->terms) {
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
        packed_grid(kernels_, packed_tiled_ + tile * tiling_.tiled_vectors * kernels_.vector_bytes, sizes_);
    aim(lanes, role, group);
    lanes.pack(begin_, sizes_, packed);
    return packed;
  }

  void filter_tile(i64 group) {
    take_labels(group);
    aim(tiled_, job_.tiled, group);
    const Grid result = job_.tiled.in_place ? tiled_.in_place(begin_) : packed_grid(kernels_, packed_tiled_, sizes_);
    const std::byte* const bias = job_.bias ? bias_in(memory_of(group)).data : nullptr;
    correlation_.add = false;
    correlation_.start = job_.fused ? nullptr : bias;
    for (i64 summand = 0; summand < job_.summands; ++summand) {
      aim(signal_, job_.signal, group, summand);
      correlate_terms(as_read(filter_in(memory_of(group), summand)), result);
    }
    if (job_.fused) {
      kernels_.finish(
          {.epilogue = job_.epilogue,
           .sums = result.data,
           .count = packed_vectors(sizes_),
           .bias = job_.full_bias ? pack_tile(biases_, job_.biases, group, 1).data : bias,
           .full_bias = job_.full_bias,
           .residual = job_.residual ? pack_tile(residuals_, job_.residuals, group, 1 + job_.full_bias).data : nullptr,
           .scales = job_.quantized ? scales_of(group) : nullptr,
           .step = job_.step});
    }
    if (!job_.tiled.in_place) tiled_.unpack(begin_, sizes_, result);
  }

  void differentiate_tile(i64 group) {
    take_labels(group);
    aim(signal_, job_.signal, group);
    if (job_.tiled.in_place) aim(tiled_, job_.tiled, group);
    Grid gradient = job_.tiled.in_place ? tiled_.in_place(begin_) : pack_tile(tiled_, job_.tiled, group, 0);
    correlation_.add = true;
    correlate_terms(gradient, as_read(filter_in(memory_of(group), 0)));
    for (i64 next = 0; job_.bias && next < correlation_.groups; ++next, gradient.data += kernels_.vector_bytes) {
      correlate(kernels_.correlate, {&stretches_[0]->sum, &stretches_[1]->sum, &stretches_[2]->sum}, gradient,
                ones(kernels_), bias_in(memory_of(group + next)));
    }
  }

  const Job& job_;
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

  // The present batch: the first tile of its shape, and from there each of its own.
  const Stretch* stretches_[3] = {};
  Point begin_{};
  Point sizes_{};
  int copies_ = 0;
  i64 images_[most_lanes] = {};
  Point shifts_[most_lanes] = {};
  Point signal_shifts_[most_lanes] = {};
};

}  // namespace

i64 scratch_bytes(const Job& job, const Tiling& tiling) {
  return (tiling.groups_per_range() * group_vectors(job) + (job.labels ? 2 : 1) * tile_vectors(job, tiling)) *
         job.kernels->vector_bytes;
}

void run(const Job& job, const Tiling& tiling, const Operands& operands) {
  const auto for_each_task = [&](i64 count, double cycles, auto visit) {
    cpu::share_out(count, cycles, [&](cpu::Tasks& tasks) {
      Worker worker(job, tiling, operands);
      while (const auto task = tasks.next()) visit(worker, *task);
    });
  };
  const i64 tasks = tiling.ranges * tiling.parts;
  if (!job.weight_gradient)
    return for_each_task(tasks, tiling.cycles, [](Worker& worker, i64 task) { worker.filter(task); });

  thread_local cpu::Scratch scratch;
  const i64 vectors = tiling.parts > 1 ? tiling.parts * group_vectors(job) : 0;  // per group
  std::byte* const partial = scratch.reserve(tiling.groups * vectors * job.kernels->vector_bytes);
  for_each_task(tasks, tiling.cycles, [&](Worker& worker, i64 task) { worker.differentiate(task, partial); });
  if (tiling.parts == 1) return;
  constexpr double cycles_per_vector = 10;  // from another core's cache
  for_each_task(tiling.groups, static_cast<double>(tiling.groups * vectors) * cycles_per_vector,
                [&](Worker& worker, i64 group) {
                  worker.store_gradients(group, partial + group * vectors * job.kernels->vector_bytes);
                });
}

}  // namespace chanwise::depthwise::vector
