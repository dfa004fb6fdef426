// The dense convolutions on the CPU. A few hundred pixels are packed at a time, with a chunk of their channels.
// Each tap of each tile is then one matrix product, over the pixels at which it meets no padding.
#include <algorithm>
#include <vector>

#include "ops/dense_conv/algorithms.h"
#include "ops/dense_conv/vector/block.h"
#include "runtime/cpu/threads.h"

namespace chanwise::dense_conv {
namespace {

constexpr int chunk_channels = 128;
constexpr int gradient_inputs = 64;  // a chunk of the input's channels, where the sums of all taps are held at once
constexpr int most_side = 32;
constexpr i64 task_pixels = 256;
constexpr i64 gradient_tasks = 32;  // fixed, so that the sums do not depend on the number of threads
constexpr i64 largest_extent = 1 << 20;

// A length in nearly equal pieces.
struct Cut {
  i64 whole = 0;
  i64 length = 1;

  [[nodiscard]] i64 count() const { return ceil_div(whole, length); }
  [[nodiscard]] Range at(i64 index, i64 origin = 0) const {
    return {origin + index * length, origin + std::min((index + 1) * length, whole)};
  }
  Range take(i64& number, i64 origin = 0) const { return at(take_from(number, count()), origin); }
};

struct CpuPlan {
  DenseConv problem;
  Geometry geometry;
  const Target& target;
  Kernels kernels;
  simd::RowKernels sums;
  Cut images, sides[2];  // of the results or, in the weight gradient, of one tile of the output
  Cut inputs, outputs;
  i64 parts = 1;

  [[nodiscard]] i64 pixel_units() const { return images.count() * sides[0].count() * sides[1].count(); }
  [[nodiscard]] i64 filter_units() const {
    return geometry.groups * geometry.tiles[0] * geometry.tiles[1] * inputs.count() * outputs.count();
  }
  [[nodiscard]] Box filter_box(Range own_inputs, Range own_outputs) const {
    return {Range{0, geometry.axes[0].taps}, {0, geometry.axes[1].taps}, own_inputs, own_outputs};
  }
  [[nodiscard]] i64 filter_bytes() const {
    return Block(filter_box(inputs.at(0), outputs.at(0)), sums.sum_bytes).bytes();
  }
};

Range overlap(Range a, Range b) {
  const auto begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

Range inputs_of(const Axis& axis, Range outputs) {
  return overlap({outputs.begin * axis.stride - axis.pad,
                  (outputs.end - 1) * axis.stride - axis.pad + span_of(axis.taps, axis.dilation)},
                 {0, axis.input});
}

// Those at which any of some taps meets the inputs.
Range outputs_of(const Axis& axis, Range inputs, Range taps) {
  return overlap({ceil_div<i64>(inputs.begin + axis.pad - (taps.end - 1) * axis.dilation, axis.stride),
                  ceil_div<i64>(inputs.end + axis.pad - taps.begin * axis.dilation, axis.stride)},
                 {0, axis.output});
}

// A tap of a tile along one axis, with the outputs at which it joins two blocks.
struct Visit {
  i64 tile;
  i64 tap;
  Range outputs;
};

std::vector<Visit> visits_of(const Geometry& geometry, int index, Range inputs, Range outputs) {
  const i64 length = geometry.tile_length(index);
  std::vector<Visit> visits;
  for (i64 tile = outputs.begin / length; tile * length < outputs.end; ++tile) {
    for (i64 tap = 0; tap < geometry.axes[index].taps; ++tap) {
      const Range own = overlap(overlap(outputs, {tile * length, (tile + 1) * length}),
                                outputs_of(geometry.axes[index], inputs, {tap, tap + 1}));
      if (length_of(own) > 0) visits.push_back({tile, tap, own});
    }
  }
  return visits;
}

// Some channels of one tile's filter.
struct FilterUnit {
  Range outputs, inputs;
  i64 tiles[2], group;

  FilterUnit(const CpuPlan& plan, i64 number) : outputs(plan.outputs.take(number)), inputs(plan.inputs.take(number)) {
    tiles[1] = take_from(number, plan.geometry.tiles[1]);
    tiles[0] = take_from(number, plan.geometry.tiles[0]);
    group = number;
  }
};

class Worker {
 public:
  Worker(const CpuPlan& plan, const Operands& operands) : plan_(plan), g_(plan.geometry), operands_(operands) {}

  // A task of the forward pass or the input gradient.
  void filter(i64 number) {
    const bool forward = plan_.problem.pass == Pass::forward;
    Box own;
    own[3] = (forward ? plan_.outputs : plan_.inputs).take(number);
    own[2] = plan_.sides[1].take(number);
    own[1] = plan_.sides[0].take(number);
    own[0] = plan_.images.take(number);
    const i64 group = number;
    const Block results = block(own, Store::results);
    results.clear();
    Box other = own;
    for (int index = 0; index < 2; ++index) {
      const Axis& axis = g_.axes[index];
      other[index + 1] = forward ? inputs_of(axis, own[index + 1]) : outputs_of(axis, own[index + 1], {0, axis.taps});
    }
    const Cut& summed = forward ? plan_.inputs : plan_.outputs;
    for (i64 chunk = 0; chunk < summed.count(); ++chunk) {
      other[3] = summed.at(chunk);
      const Block source = block(other, Store::source);
      source.load(forward ? input(group) : output(group));
      for_each_visit(
          forward ? source : results, forward ? results : source, [&](const Visit& down, const Visit& across) {
            const Block taps =
                block({Range{down.tap, down.tap + 1}, {across.tap, across.tap + 1}, other[3], own[3]}, Store::taps);
            Tensor filter = weight(group, down.tile, across.tile);
            if (!forward) std::swap(filter.strides[2], filter.strides[3]);
            taps.load(filter);
            list_channels(length_of(other[3]), taps.stride(2));
            plan_.kernels.multiply({.a = source.data(),
                                    .b = taps.data(),
                                    .results = results.data(),
                                    .a_rows = (forward ? input_pixels_ : output_pixels_).data(),
                                    .result_rows = (forward ? output_pixels_ : input_pixels_).data(),
                                    .rows = std::ssize(input_pixels_),
                                    .a_depths = channels_.data(),
                                    .b_depths = lines_.data(),
                                    .depth = std::ssize(lines_),
                                    .columns = results.channels()});
          });
    }
    results.store(forward ? output(group) : input(group));
  }

  // A task of the weight gradient. With several parts its sums go to `partial`, for `add_parts`.
  void correlate(i64 number, std::byte* partial) {
    const FilterUnit unit(plan_, number / plan_.parts);
    const Box box = plan_.filter_box(unit.inputs, unit.outputs);
    const Block sums = plan_.parts == 1 ? block(box, Store::taps) : part_of(box, partial, number);
    sums.clear();
    list_channels(length_of(unit.inputs), sums.stride(2));
    const i64 part = number % plan_.parts;
    for (i64 at = part * plan_.pixel_units() / plan_.parts; at < (part + 1) * plan_.pixel_units() / plan_.parts; ++at) {
      i64 rest = at;
      const Range columns = plan_.sides[1].take(rest, unit.tiles[1] * g_.tile_length(1));
      const Range rows = plan_.sides[0].take(rest, unit.tiles[0] * g_.tile_length(0));
      const Range images = plan_.images.at(rest);
      const Block x =
          block({images, inputs_of(g_.axes[0], rows), inputs_of(g_.axes[1], columns), unit.inputs}, Store::source);
      const Block dy = block({images, rows, columns, unit.outputs}, Store::results);
      x.load(input(unit.group));
      if (plan_.problem.affine) rectify(x, *plan_.problem.affine);
      dy.load(output(unit.group));
      for_each_visit(x, dy, [&](const Visit& down, const Visit& across) {
        plan_.kernels.multiply({.a = x.data(),
                                .b = dy.data(),
                                .results = sums.data() + sums.offset_of(down.tap, across.tap, unit.inputs.begin),
                                .a_rows = channels_.data(),
                                .result_rows = lines_.data(),
                                .rows = std::ssize(lines_),
                                .a_depths = input_pixels_.data(),
                                .b_depths = output_pixels_.data(),
                                .depth = std::ssize(input_pixels_),
                                .columns = sums.channels()});
      });
    }
    if (plan_.parts == 1) finish(unit, sums);
  }

  void add_parts(i64 number, std::byte* partial) {
    const FilterUnit unit(plan_, number);
    const Box box = plan_.filter_box(unit.inputs, unit.outputs);
    const Block sums = part_of(box, partial, number * plan_.parts);
    const int size = plan_.sums.sum_bytes;
    for (i64 part = 1; part < plan_.parts; ++part) {
      plan_.sums.add({sums.data(), size}, {part_of(box, partial, number * plan_.parts + part).data(), size},
                     sums.bytes() / size);
    }
    finish(unit, sums);
  }

 private:
  enum class Store : std::uint8_t { source, results, taps, scales, biases };

  [[nodiscard]] Block block(const Box& box, Store store) const {
    thread_local std::array<cpu::Scratch, 5> scratch;
    const int size = plan_.sums.sum_bytes;
    return {box, size, scratch[static_cast<int>(store)].reserve(std::max<i64>(Block(box, size).bytes(), 1))};
  }
  [[nodiscard]] Block part_of(const Box& box, std::byte* partial, i64 task) const {
    return {box, plan_.sums.sum_bytes, partial + task * plan_.filter_bytes()};
  }

  [[nodiscard]] Tensor tensor(const View& view, Slot slot, i64 offset, const std::array<i64, 4>& strides) const {
    const int size = size_of(view.dtype);
    return {static_cast<std::byte*>(operands_[slot]) + offset * size, strides, size, plan_.target.rows.of(view.dtype)};
  }
  [[nodiscard]] Tensor image(Slot slot, const ImageStrides& own, i64 group) const {
    return tensor(plan_.problem.input, slot, group * own.group,
                  {own.image, own.spatial[0], own.spatial[1], own.channel});
  }
  [[nodiscard]] Tensor input(i64 group) const { return image(input_slot, g_.input, group); }
  [[nodiscard]] Tensor output(i64 group) const { return image(output_slot, g_.output, group); }
  [[nodiscard]] Tensor weight(i64 group, i64 down, i64 across) const {
    const FilterStrides& own = g_.weight;
    return tensor(plan_.problem.weight, weight_slot,
                  own.first_tap + group * own.group + down * own.tile[0] + across * own.tile[1],
                  {own.tap[0], own.tap[1], own.input, own.output});
  }

  // The offsets of so many channels, in a pixel and as the lines of a tap.
  void list_channels(i64 count, i64 line_bytes) {
    channels_.resize(count);
    lines_.resize(count);
    for (i64 index = 0; index < count; ++index) {
      channels_[index] = index * plan_.sums.sum_bytes;
      lines_[index] = index * line_bytes;
    }
  }

  // Lists the pairs of pixels that each visit joins, and then calls `act`.
  void for_each_visit(const Block& x, const Block& y, const auto& act) {
    const auto& [rows, columns] = g_.axes;
    const std::vector<Visit> acrosses = visits_of(g_, 1, x.box()[2], y.box()[2]);
    for (const Visit& down : visits_of(g_, 0, x.box()[1], y.box()[1])) {
      for (const Visit& across : acrosses) {
        input_pixels_.clear();
        output_pixels_.clear();
        for (i64 image = x.box()[0].begin; image < x.box()[0].end; ++image) {
          for (i64 row = down.outputs.begin; row < down.outputs.end; ++row) {
            for (i64 column = across.outputs.begin; column < across.outputs.end; ++column) {
              input_pixels_.push_back(
                  x.offset_of(image, row * rows.stride - rows.pad + down.tap * rows.dilation,
                              column * columns.stride - columns.pad + across.tap * columns.dilation));
              output_pixels_.push_back(y.offset_of(image, row, column));
            }
          }
        }
        act(down, across);
      }
    }
  }

  void rectify(const Block& x, const Affine& affine) const {
    const Box box{Range{0, 1}, {0, 1}, {0, 1}, x.box()[3]};
    const Block scales = block(box, Store::scales);
    const Block biases = block(box, Store::biases);
    scales.load(tensor(affine.scale, scale_slot, 0, {0, 0, 0, g_.scale_stride}));
    biases.load(tensor(affine.bias, bias_slot, 0, {0, 0, 0, g_.bias_stride}));
    plan_.kernels.rectify(x.data(), x.bytes() / x.stride(2), x.channels(), scales.data(), biases.data());
  }

  void finish(const FilterUnit& unit, const Block& sums) const {
    const Tensor filter = weight(unit.group, unit.tiles[0], unit.tiles[1]);
    if (g_.alpha != 1 || g_.beta != 0) {
      const Block previous = block(sums.box(), Store::source);
      g_.beta != 0 ? previous.load(filter) : previous.clear();
      plan_.kernels.blend(sums.data(), g_.alpha, previous.data(), g_.beta, sums.bytes() / plan_.sums.sum_bytes);
    }
    sums.store(filter);
  }

  const CpuPlan& plan_;
  const Geometry& g_;
  const Operands& operands_;
  std::vector<i64> input_pixels_, output_pixels_, channels_, lines_;
};

void share_out(const CpuPlan& plan, const Operands& operands, i64 tasks, double cycles, const auto& act) {
  cpu::share_out(tasks, cycles, [&](cpu::Tasks& share) {
    Worker worker(plan, operands);
    while (const auto task = share.next()) act(worker, *task);
  });
}

void run(const CpuPlan& plan, const Operands& operands, double cycles) {
  if (plan.problem.pass != Pass::grad_weight) {
    const i64 chunks = (plan.problem.pass == Pass::forward ? plan.outputs : plan.inputs).count();
    share_out(plan, operands, plan.geometry.groups * plan.pixel_units() * chunks, cycles,
              [](Worker& worker, i64 task) { worker.filter(task); });
    return;
  }
  const i64 tasks = plan.filter_units() * plan.parts;
  const i64 bytes = plan.parts > 1 ? tasks * plan.filter_bytes() : 0;
  cpu::Scratch memory;
  std::byte* const partial = memory.reserve(bytes);
  share_out(plan, operands, tasks, cycles, [&](Worker& worker, i64 task) { worker.correlate(task, partial); });
  if (plan.parts == 1) return;
  share_out(plan, operands, plan.filter_units(), static_cast<double>(bytes) / 8,
            [&](Worker& worker, i64 task) { worker.add_parts(task, partial); });
}

// False if a task would need too much memory.
bool divide(CpuPlan& plan) {
  const Geometry& g = plan.geometry;
  const Pass pass = plan.problem.pass;
  double pixels = 1;  // that a task packs of one image, at most
  for (const int index : {1, 0}) {
    const Axis& axis = g.axes[index];
    const i64 span = span_of(axis.taps, axis.dilation);
    if (std::max(axis.stride, span) > largest_extent) return false;
    const i64 scale = pass == Pass::grad_input ? axis.stride : 1;
    const i64 most =
        index == 1 ? most_side : task_pixels / plan.sides[1].length * (pass == Pass::grad_input ? g.axes[1].stride : 1);
    const i64 length = even_part(g.tile_length(index), static_cast<int>(std::max<i64>(most, 1)));
    plan.sides[index] = {pass == Pass::grad_input ? axis.input
                         : pass == Pass::forward  ? axis.output
                                                  : g.tile_length(index),
                         length * scale};
    pixels *= static_cast<double>(std::min(length * axis.stride + span, std::max(axis.input, axis.output)));
  }
  const i64 area = plan.sides[0].length * plan.sides[1].length /
                   (pass == Pass::grad_input ? g.axes[0].stride * g.axes[1].stride : 1);
  plan.images = {g.images, std::clamp<i64>(task_pixels / std::max<i64>(area, 1), 1, std::max<i64>(g.images, 1))};
  plan.inputs = {g.inputs, pass == Pass::grad_weight ? gradient_inputs : chunk_channels};
  plan.outputs = {g.outputs, chunk_channels};
  const double pixel_bytes = chunk_channels * plan.sums.sum_bytes;
  if (pixels * static_cast<double>(plan.images.length) * pixel_bytes > most_scratch_bytes) return false;
  if (pass != Pass::grad_weight) return true;
  if (plan.filter_bytes() > most_scratch_bytes) return false;
  const i64 room = static_cast<i64>(workspace_allowance) / plan.filter_bytes() / plan.filter_units();
  plan.parts = std::max<i64>(std::min({gradient_tasks / plan.filter_units(), plan.pixel_units(), room}), 1);
  return true;
}

}  // namespace

Verdict plan_vector(const Target& target, const DenseConv& problem) {
  if (!is_supported(target.rows.set)) return lacks_instructions;
  const DType dtype = problem.input.dtype;
  // The widest vectors are listed first, and so win the tie.
  constexpr double terms_per_us = 30'000;
  constexpr double terms_per_cycle = 12;
  const double terms = problem.work().multiply_adds;
  Schedule schedule{.on_host = [](const Operands& /*operands*/) {}, .estimate_us = terms / terms_per_us, .fast = true};
  if (element_count(problem.result().sizes) == 0) return std::vector{schedule};
  CpuPlan plan{.problem = problem,
               .geometry = problem.geometry(),
               .target = target,
               .kernels = target.kernels[static_cast<int>(dtype)],
               .sums = target.rows.of(dtype == DType::float64 ? dtype : DType::float32)};
  if (!divide(plan)) return needs_much_scratch;
  schedule.on_host = [plan, terms](const Operands& operands) { run(plan, operands, terms / terms_per_cycle); };
  return std::vector{schedule};
}

}  // namespace chanwise::dense_conv
