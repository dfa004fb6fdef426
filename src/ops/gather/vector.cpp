// Padding and sliding windows on the CPU, a row of the input at a time. What a row becomes is worked out once, as a few
// evenly spaced stretches. The forward pass copies those, and the backward pass adds them up in a row of sums.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "core/window.h"
#include "ops/gather/algorithms.h"
#include "runtime/cpu/threads.h"

namespace chanwise::gather {
namespace {

constexpr i64 task_elements = 16384;  // enough to hide the start of a task, and few enough for the cache
constexpr i64 shortest_row = 8;

struct Stretch {
  i64 output;  // the offset of the first
  i64 count;
  i64 input;       // the coordinate of the first
  i64 input_step;  // and from there to the next
  bool constant = false;
};

std::vector<Stretch> stretches_of(const Dimension& row) {
  const Axis& axis = row.axis;
  const i64 beyond = axis.outside == Outside::reflect ? -1 : axis.outside == Outside::circular ? 1 : 0;
  std::vector<Stretch> stretches;
  for (i64 tap = 0; tap < axis.taps; ++tap) {
    const auto add = [&](i64 begin, i64 end, bool inside) {
      if (begin >= end) return;
      const i64 place = begin * axis.stride - axis.pad + tap * axis.dilation;
      stretches.push_back({.output = begin * row.output_stride + tap * row.tap_stride,
                           .count = end - begin,
                           .input = row.first + source_of(axis.outside, place, axis.input),
                           .input_step = inside ? axis.stride : beyond,
                           .constant = !inside && axis.outside == Outside::zeros});
    };
    const auto [begin, end] = outputs_inside(axis, tap);
    add(0, std::min<i64>(begin, axis.output), false);
    add(begin, end, true);
    add(end, axis.output, false);
  }
  return stretches;
}

struct CpuPlan {
  Gather gather;  // without the row's dimension
  Dimension row;
  std::vector<Stretch> stretches;
  simd::RowKernels kernels;
  i64 rows;
  i64 parts;  // of one row
  i64 rows_per_task;
};

// The rows of the input in the backward pass. In the forward pass a row counts once for each of its copies.
i64 extent_of(const Dimension& dimension, bool backward) {
  return backward ? dimension.size : dimension.axis.output * dimension.axis.taps;
}

template <class T>
class Copier {
 public:
  Copier(const CpuPlan& plan, const Operands& operands) : plan_(plan), dimensions_(plan.gather.dimensions) {
    inputs_[0] = static_cast<const T*>(operands[plan.gather.input]);
    outputs_[0] = static_cast<T*>(operands[plan.gather.output]);
  }

  void run(i64 first_row, i64 rows, i64 part) {
    for (std::size_t axis = dimensions_.size(); axis-- > 0;) {
      taps_[axis] = take_from(first_row, dimensions_[axis].axis.taps);
      positions_[axis] = take_from(first_row, dimensions_[axis].axis.output);
    }
    for (std::size_t changed = 0; rows > 0; changed = advance()) {
      for (std::size_t axis = changed; axis < dimensions_.size(); ++axis) enter(axis);
      const i64 count = std::min(even_rows(), rows);
      copy_rows(inputs_[dimensions_.size()], outputs_[dimensions_.size()], count, part);
      if (count > 1) positions_[dimensions_.size() - 1] += count - 1;
      rows -= count;
    }
  }

 private:
  // How many rows from the present one on are evenly spaced on both sides, up to as many as the first cache holds.
  [[nodiscard]] i64 even_rows() const {
    if (dimensions_.empty() || dimensions_.back().has_windows()) return 1;
    const Axis& axis = dimensions_.back().axis;
    const i64 position = positions_[dimensions_.size() - 1];
    const i64 end = std::min(axis.pad + axis.input, axis.output);
    return position < axis.pad ? 1 : std::max<i64>(std::min(end - position, plan_.rows_per_task / 8), 1);
  }

  // Returns the outermost axis that it changed.
  std::size_t advance() {
    for (std::size_t axis = dimensions_.size(); axis-- > 0;) {
      if (++taps_[axis] < dimensions_[axis].axis.taps) return axis;
      taps_[axis] = 0;
      if (++positions_[axis] < dimensions_[axis].axis.output) return axis;
      positions_[axis] = 0;
    }
    return 0;
  }

  void enter(std::size_t index) {
    const Dimension& dimension = dimensions_[index];
    const Axis& axis = dimension.axis;
    const i64 place = positions_[index] * axis.stride - axis.pad + taps_[index] * axis.dilation;
    const i64 at = source_of(axis.outside, place, axis.input);
    const bool inside = inputs_[index] != nullptr && at >= 0 && at < axis.input;
    inputs_[index + 1] = inside ? inputs_[index] + (dimension.first + at) * dimension.input_stride : nullptr;
    outputs_[index + 1] =
        outputs_[index] + positions_[index] * dimension.output_stride + taps_[index] * dimension.tap_stride;
  }

  void copy_rows(const T* input, T* output, i64 rows, i64 part) const {
    const i64 output_step = plan_.row.output_stride;
    const i64 input_pitch = rows > 1 ? dimensions_.back().input_stride : 0;
    const i64 output_pitch = rows > 1 ? dimensions_.back().output_stride : 0;
    const auto fill = static_cast<T>(plan_.gather.fill);
    for (const Stretch& stretch : plan_.stretches) {
      const i64 share = plan_.parts == 1 ? stretch.count : ceil_div(stretch.count, plan_.parts);
      const i64 first = part * share;
      const i64 count = std::min(share, stretch.count - first);
      if (count <= 0) continue;
      T* const to = output + stretch.output + first * output_step;
      // The longer loop is the inner one.
      const auto write = [=](auto value_at) {
        for (i64 row = 0; count >= rows && row < rows; ++row) {
          for (i64 i = 0; i < count; ++i) to[row * output_pitch + i * output_step] = value_at(row, i);
        }
        for (i64 i = 0; count < rows && i < count; ++i) {
#pragma GCC unroll 4
          for (i64 row = 0; row < rows; ++row) to[row * output_pitch + i * output_step] = value_at(row, i);
        }
      };
      if (input == nullptr || stretch.constant) {
        write([&](i64 /*row*/, i64 /*i*/) { return fill; });
        continue;
      }
      const T* const from = input + (stretch.input + first * stretch.input_step) * plan_.row.input_stride;
      const i64 input_step = stretch.input_step * plan_.row.input_stride;
      if (input_step == 1 && output_step == 1 && count >= shortest_row) {
        for (i64 row = 0; row < rows; ++row)
          std::memcpy(to + row * output_pitch, from + row * input_pitch, count * sizeof(T));
      } else {
        write([=](i64 row, i64 i) { return from[row * input_pitch + i * input_step]; });
      }
    }
  }

  const CpuPlan& plan_;
  std::span<const Dimension> dimensions_;
  std::array<i64, Dims::capacity> positions_{};
  std::array<i64, Dims::capacity> taps_{};
  // Where the axes before each have led. An input in the padding is null.
  std::array<const T*, Dims::capacity> inputs_{};
  std::array<T*, Dims::capacity> outputs_{};
};

class Adder {
 public:
  Adder(const CpuPlan& plan, const Operands& operands)
      : plan_(plan),
        dimensions_(plan.gather.dimensions),
        size_(size_of(plan.gather.dtype)),
        length_(ceil_div(plan.row.size, plan.parts)),
        input_(static_cast<std::byte*>(operands[plan.gather.input])),
        output_(static_cast<std::byte*>(operands[plan.gather.output])) {
    thread_local cpu::Scratch scratch;
    sums_ = scratch.reserve(length_ * plan.kernels.sum_bytes);
  }

  void run(i64 first_row, i64 rows, i64 part) {
    const i64 begin = part * length_;
    const i64 count = std::min(length_, plan_.row.size - begin);
    if (count <= 0) return;
    clip(begin, count);
    for (std::size_t axis = dimensions_.size(); axis-- > 0;) at_[axis] = take_from(first_row, dimensions_[axis].size);
    for (; rows > 0; --rows) {
      std::memset(sums_, 0, count * plan_.kernels.sum_bytes);
      add_copies(0, 0);
      i64 offset = begin * plan_.row.input_stride;
      for (std::size_t axis = 0; axis < dimensions_.size(); ++axis)
        offset += at_[axis] * dimensions_[axis].input_stride;
      plan_.kernels.store({sums_, plan_.kernels.sum_bytes}, {input_ + offset * size_, plan_.row.input_stride * size_},
                          count);
      for (std::size_t axis = dimensions_.size(); axis-- > 0; at_[axis] = 0) {
        if (++at_[axis] < dimensions_[axis].size) break;
      }
    }
  }

 private:
  // Keeps what the stretches add to `count` inputs from `begin` on, and counts inputs from there.
  void clip(i64 begin, i64 count) {
    stretches_.clear();
    for (Stretch stretch : plan_.stretches) {
      const i64 step = stretch.input_step;
      const i64 ahead = step < 0 ? begin + count - 1 - stretch.input : stretch.input - begin;
      if (stretch.constant || (step == 0 && (ahead < 0 || ahead >= count))) continue;
      const i64 first = step == 0 ? 0 : std::max<i64>(ceil_div(-ahead, std::abs(step)), 0);
      const i64 end = step == 0 ? stretch.count : std::min(ceil_div(count - ahead, std::abs(step)), stretch.count);
      if (first >= end) continue;
      stretches_.push_back({.output = stretch.output + first * plan_.row.output_stride,
                            .count = end - first,
                            .input = stretch.input + first * step - begin,
                            .input_step = step});
    }
  }

  void add_copies(std::size_t axis, i64 offset) {
    if (axis == dimensions_.size()) return add_row(offset);
    const Dimension& dimension = dimensions_[axis];
    const auto add_each = [&](const auto& copies) {
      for (i64 copy = 0; copy < copies.count(); ++copy) add_copies(axis + 1, offset + copies[copy]);
    };
    if (dimension.is_plain()) return add_copies(axis + 1, offset + at_[axis] * dimension.output_stride);
    if (dimension.has_windows()) return add_each(WindowCopies(dimension, at_[axis]));
    add_each(PaddingCopies(dimension, at_[axis]));
  }

  void add_row(i64 offset) {
    const int sum_bytes = plan_.kernels.sum_bytes;
    for (const Stretch& stretch : stretches_) {
      plan_.kernels.add({sums_ + stretch.input * sum_bytes, stretch.input_step * sum_bytes},
                        {output_ + (offset + stretch.output) * size_, plan_.row.output_stride * size_}, stretch.count);
    }
  }

  const CpuPlan& plan_;
  std::span<const Dimension> dimensions_;
  i64 size_;
  i64 length_;  // of a part
  std::byte* input_;
  std::byte* output_;
  std::byte* sums_;
  std::vector<Stretch> stretches_;
  std::array<i64, Dims::capacity> at_{};
};

template <class Worker>
void run(const CpuPlan& plan, double cycles, const Operands& operands) {
  cpu::share_out(ceil_div(plan.rows, plan.rows_per_task) * plan.parts, cycles, [&](cpu::Tasks& tasks) {
    Worker worker(plan, operands);
    while (const auto task = tasks.next()) {
      const i64 first = *task / plan.parts * plan.rows_per_task;
      worker.run(first, std::min(plan.rows_per_task, plan.rows - first), *task % plan.parts);
    }
  });
}

// The innermost dimension, unless it is too short to be worth a row's overhead. The row sets the order of the sums, so
// where that must not follow the batch, the plain dimensions, which hold the batch, come last.
Dimension take_row(std::vector<Dimension>& dimensions, bool fixed_order) {
  const auto length = [&](const Dimension& dimension) {
    return fixed_order && dimension.is_plain() ? 0 : std::min(dimension.axis.output, shortest_row);
  };
  const auto longest = std::ranges::max_element(dimensions.rbegin(), dimensions.rend(), {}, length);
  const Dimension row = *longest;
  dimensions.erase(std::next(longest).base());
  return row;
}

// A row that is one pixel's channels becomes a row of pixels, if those lie side by side and few of them are padding.
void join_pixels(CpuPlan& plan) {
  constexpr i64 most_padding = 64;
  std::vector<Dimension>& dimensions = plan.gather.dimensions;
  Dimension& row = plan.row;
  if (dimensions.empty() || !row.is_plain() || row.input_stride != 1 || row.output_stride != 1) return;
  const Dimension pixels = dimensions.back();
  const i64 channels = row.size;
  if (pixels.has_windows() || pixels.input_stride != channels || pixels.output_stride != channels) return;
  const auto [begin, end] = outputs_inside(pixels.axis, 0);
  if (pixels.axis.output - (end - begin) > most_padding) return;
  plan.stretches.clear();
  for (const Stretch& stretch : stretches_of(pixels)) {
    const i64 together = stretch.constant || stretch.input_step == 1 ? stretch.count : 1;
    for (i64 pixel = 0; pixel < stretch.count; pixel += together) {
      plan.stretches.push_back({.output = stretch.output + pixel * channels,
                                .count = together * channels,
                                .input = (stretch.input + pixel * stretch.input_step) * channels,
                                .input_step = 1,
                                .constant = stretch.constant});
    }
  }
  row.size = pixels.size * channels;
  row.axis.output = pixels.axis.output * channels;
  dimensions.pop_back();
}

}  // namespace

Verdict plan_vector(const simd::Rows& rows, const Gather& gather, const Request& request) {
  if (!is_supported(rows.set)) return lacks_instructions;
  constexpr double bytes_per_us = 10'000;
  constexpr double cycles_per_byte = 0.25;
  // The widest vectors are listed first, and so win the tie.
  Schedule schedule{
      .on_host = [](const Operands& /*operands*/) {}, .estimate_us = gather.bytes() / bytes_per_us, .fast = true};
  if ((gather.backward ? gather.inputs() : gather.outputs()) == 0) return std::vector{schedule};

  CpuPlan plan{.gather = simplified(gather), .kernels = rows.of(gather.dtype), .rows = 1};
  const bool backward = plan.gather.backward;
  plan.row = take_row(plan.gather.dimensions, backward && request.batch_invariant);
  plan.stretches = stretches_of(plan.row);
  join_pixels(plan);
  // The longest brings the lines into the cache in their order.
  if (!backward) std::ranges::stable_sort(plan.stretches, std::greater{}, &Stretch::count);
  for (const Dimension& dimension : plan.gather.dimensions) plan.rows *= extent_of(dimension, backward);
  plan.parts = ceil_div(backward ? plan.row.size : plan.row.axis.output, task_elements);
  plan.rows_per_task = ceil_div(task_elements, std::max(plan.row.size, extent_of(plan.row, false)));

  const int size = size_of(gather.dtype);
  const auto runner = backward    ? run<Adder>
                      : size == 1 ? run<Copier<u8>>
                      : size == 2 ? run<Copier<u16>>
                      : size == 4 ? run<Copier<u32>>
                                  : run<Copier<u64>>;
  schedule.on_host = [runner, plan = std::move(plan), cycles = cycles_per_byte * gather.bytes()](
                         const Operands& operands) { runner(plan, cycles, operands); };
  return std::vector{schedule};
}

}  // namespace chanwise::gather
