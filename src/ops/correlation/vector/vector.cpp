// Correlation on the CPU. A task is a tile of one image. It packs a few channels at a time, with their padding, as
// sums. The forward pass compares single pixels, and adds up each window afterwards; the backward pass adds up the
// output's gradient over the windows first. So a window costs little.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/element.h"
#include "core/window.h"
#include "ops/correlation/algorithms.h"
#include "ops/correlation/definition.h"
#include "runtime/cpu/threads.h"

namespace chanwise::correlation {
namespace {

using simd::Row;

constexpr i64 chunk_channels = 16;
constexpr i64 most_columns = 128;
constexpr i64 most_rows = 16;
constexpr i64 volume_bytes = 256 << 10;  // half a second-level cache
constexpr i64 largest_extent = 1 << 20;  // so that products of three stay within 64 bits

// One axis of a task. Its own pixels lie `step` apart in the image. The other image is packed in that many strands
// of the same step, so that each entry is a plain shift.
struct Cut {
  i64 results;  // of the image
  i64 length;   // results of a task
  i64 step = 1;
  i64 result_step = 1;  // in own pixels, as is the next
  i64 tap_step = 0;
  i64 taps = 1;
  i64 reach;  // of the entries

  [[nodiscard]] i64 tiles() const { return ceil_div(results, length); }
  [[nodiscard]] i64 pixels(i64 count) const { return (count - 1) * result_step + (taps - 1) * tap_step + 1; }
  [[nodiscard]] i64 strands() const { return std::min(step, reach + 1); }
};

Cut cut_of(const Reach& reach, bool backward, i64 most) {
  const Axis& window = reach.window;
  Cut cut{.results = backward ? window.input : window.output, .reach = (reach.patch - 1) * reach.patch_dilation};
  if (!backward) {
    cut.step = window.taps == 1 ? window.stride : std::gcd(window.stride, window.dilation);
    cut.result_step = window.stride / cut.step;
    cut.tap_step = window.dilation / cut.step;
    cut.taps = window.taps;
  }
  cut.length = std::clamp<i64>(most / cut.result_step, 1, cut.results);
  return cut;
}

// Sizes count sums.
struct CpuPlan {
  Sides sides;
  DType dtype;
  bool backward;
  bool difference;
  Kernels kernels;
  simd::RowKernels elements;
  simd::RowKernels sums;
  Cut rows;
  Cut columns;

  [[nodiscard]] i64 entries() const { return sides.geometry.axes[0].patch * sides.geometry.axes[1].patch; }
  [[nodiscard]] i64 own_pitch() const { return round_up(columns.pixels(columns.length), block_columns); }
  [[nodiscard]] i64 strand_pitch() const { return own_pitch() + round_up(columns.reach / columns.step, 16); }
  [[nodiscard]] i64 other_pitch() const { return columns.strands() * strand_pitch(); }
  [[nodiscard]] i64 strand_rows() const { return rows.pixels(rows.length) + rows.reach / rows.step; }
  // An odd number of cache lines spreads the channels and the entries over the cache's sets.
  [[nodiscard]] i64 own_step() const { return rows.pixels(rows.length) * own_pitch() | 16; }
  [[nodiscard]] i64 other_step() const { return rows.strands() * strand_rows() * other_pitch() | 16; }
  [[nodiscard]] double scratch_bytes() const {
    const double other = static_cast<double>(rows.strands() * strand_rows()) * static_cast<double>(other_pitch());
    const double layers = static_cast<double>(2 * chunk_channels + entries() + 1);
    return (chunk_channels * (other + 16) + layers * static_cast<double>(own_step())) * sums.sum_bytes;
  }
};

struct Reader {
  DType dtype;
  const void* data;

  double operator[](i64 offset) const { return read_element(dtype, data, offset); }
};

class Worker {
 public:
  Worker(const CpuPlan& plan, const Operands& operands)
      : plan_(plan),
        geometry_(plan.sides.geometry),
        operands_(operands),
        size_(size_of(plan.dtype)),
        sum_size_(plan.sums.sum_bytes) {
    const auto& [down, across] = geometry_.axes;
    for (i64 entry = 0; entry < plan.entries(); ++entry) {
      const i64 row = entry / across.patch * down.patch_dilation;
      const i64 column = entry % across.patch * across.patch_dilation;
      shifts_.push_back((row % plan.rows.step * plan.strand_rows() + row / plan.rows.step) * plan.other_pitch() +
                        column % plan.columns.step * plan.strand_pitch() + column / plan.columns.step);
    }
    thread_local cpu::Scratch scratch;
    own_ = scratch.reserve(static_cast<std::size_t>(plan.scratch_bytes()));
    gradient_ = own_ + chunk_channels * plan.own_step() * sum_size_;
    other_ = gradient_ + chunk_channels * plan.own_step() * sum_size_;
    volume_ = other_ + chunk_channels * plan.other_step() * sum_size_;
    line_ = volume_ + plan.entries() * plan.own_step() * sum_size_;
  }

  void run(i64 task) {
    first_.column = take_from(task, plan_.columns.tiles()) * plan_.columns.length;
    first_.row = take_from(task, plan_.rows.tiles()) * plan_.rows.length;
    side_ = &plan_.sides.at[take_from(task, plan_.sides.count)];
    image_ = task;
    count_ = {std::min(plan_.rows.length, plan_.rows.results - first_.row),
              std::min(plan_.columns.length, plan_.columns.results - first_.column)};
    const auto start = [&](const Axis& axis, i64 result) {
      return plan_.backward ? result : result * axis.stride - axis.pad;
    };
    corner_ = {start(geometry_.axes[0].window, first_.row), start(geometry_.axes[1].window, first_.column)};

    std::memset(volume_, 0, plan_.entries() * plan_.own_step() * sum_size_);
    if (plan_.backward) pack_volume();
    for (i64 channel = 0; channel < geometry_.channels; channel += chunk_channels) {
      take_chunk(channel, std::min(chunk_channels, geometry_.channels - channel));
    }
    if (!plan_.backward) store_volume();
  }

 private:
  using Formula = Definition<double, Reader>;

  [[nodiscard]] void* own_image() const { return operands_[side_->is_second ? second_slot : first_slot]; }
  [[nodiscard]] void* other_image() const { return operands_[side_->is_second ? first_slot : second_slot]; }
  [[nodiscard]] Formula formula() const {
    return {geometry_,
            *side_,
            plan_.difference,
            {plan_.dtype, own_image()},
            {plan_.dtype, other_image()},
            {plan_.dtype, operands_[output_slot]}};
  }
  [[nodiscard]] Row elements_at(void* data, i64 offset, i64 stride) const {
    return {static_cast<std::byte*>(data) + offset * size_, stride * size_};
  }
  [[nodiscard]] Row sums_at(std::byte* data, i64 index, i64 step = 1) const {
    return {data + index * sum_size_, step * sum_size_};
  }

  // `rows` by `pitch` pixels from `corner` on, at the task's steps, for some channels that lie `step` apart in `to`.
  void pack(void* image, const ImageStrides& strides, Pixel corner, Range channels, std::byte* to, i64 step, i64 rows,
            i64 pitch, i64 columns) const {
    const Axis across{.input = geometry_.axes[1].window.input,
                      .output = columns,
                      .stride = plan_.columns.step,
                      .pad = -corner.column};
    const Range inside = outputs_inside(across, 0);
    for (i64 row = 0; row < rows; ++row) {
      const Pixel at{corner.row + row * plan_.rows.step, corner.column + inside.begin * plan_.columns.step};
      const bool has_data = inside.begin < inside.end && at.row >= 0 && at.row < geometry_.axes[0].window.input;
      for (i64 channel = channels.begin; channel < channels.end; ++channel) {
        std::byte* const sums = sums_at(to, (channel - channels.begin) * step + row * pitch).data;
        if (!has_data || inside.end - inside.begin < columns) std::memset(sums, 0, columns * sum_size_);
        if (!has_data) continue;
        plan_.elements.load(sums_at(sums, inside.begin),
                            elements_at(image, Formula::offset_of(strides, image_, channel, at),
                                        plan_.columns.step * strides.spatial[1]),
                            inside.end - inside.begin);
      }
    }
  }

  void pack_other(Range channels, i64 rows) const {
    for (i64 down = 0; down < plan_.rows.strands(); ++down) {
      for (i64 across = 0; across < plan_.columns.strands(); ++across) {
        const Pixel corner{corner_.row + side_->first_shift[0] + down, corner_.column + side_->first_shift[1] + across};
        pack(other_image(), side_->other, corner, channels,
             sums_at(other_, down * plan_.strand_rows() * plan_.other_pitch() + across * plan_.strand_pitch()).data,
             plan_.other_step(), rows + plan_.rows.reach / plan_.rows.step, plan_.other_pitch(), plan_.strand_pitch());
      }
    }
  }

  void take_chunk(i64 first_channel, i64 channels) {
    const Range range{first_channel, first_channel + channels};
    const i64 rows = plan_.rows.pixels(count_.row);
    const i64 pitch = plan_.own_pitch();
    if (!plan_.backward || plan_.difference)
      pack(own_image(), side_->own, corner_, range, own_, plan_.own_step(), rows, pitch, pitch);
    pack_other(range, rows);
    for (i64 row = 0; row < rows; ++row) {
      (plan_.backward ? plan_.kernels.differentiate
                      : plan_.kernels.correlate)({.own = sums_at(own_, row * pitch).data,
                                                  .other = sums_at(other_, row * plan_.other_pitch()).data,
                                                  .volume = sums_at(volume_, row * pitch).data,
                                                  .gradient = sums_at(gradient_, row * pitch).data,
                                                  .own_step = plan_.own_step(),
                                                  .other_step = plan_.other_step(),
                                                  .volume_step = plan_.own_step(),
                                                  .shifts = shifts_.data(),
                                                  .entries = plan_.entries(),
                                                  .channels = channels,
                                                  .columns = plan_.columns.pixels(count_.column)});
      for (i64 channel = 0; plan_.backward && channel < channels; ++channel)
        store_gradient(first_channel, channel, row);
    }
  }

  // Divides a row of sums and stores it. `exact` gives the result of a column, for those that are not finite.
  void store(std::byte* sums, Row to, const auto& exact) const {
    const bool finite = plan_.kernels.divide(sums, count_.column, geometry_.divisor);
    plan_.elements.store(sums_at(sums, 0), to, count_.column);
    for (i64 column = 0; !finite && column < count_.column; ++column) {
      if (std::isfinite(read_element(sum_size_ == 8 ? DType::float64 : DType::float32, sums, column))) continue;
      write_element(plan_.dtype, to.data + column * to.step, 0, exact(first_.column + column));
    }
  }

  void store_gradient(i64 first_channel, i64 index, i64 row) const {
    const i64 channel = first_channel + index;
    const Pixel at{first_.row + row, first_.column};
    void* const gradient = operands_[side_->is_second ? second_gradient_slot : first_gradient_slot];
    store(sums_at(gradient_, index * plan_.own_step() + row * plan_.own_pitch()).data,
          elements_at(gradient, Formula::offset_of(side_->gradient, image_, channel, at), side_->gradient.spatial[1]),
          [&](i64 column) { return formula().gradient(image_, channel, {at.row, column}); });
  }

  // Calls `visit(entry, row, sums)` for each entry and each of the task's rows of results.
  void for_each_row(const auto& visit) const {
    const i64 patch_columns = geometry_.axes[1].patch;
    for (i64 row = 0; row < count_.row; ++row) {
      std::byte* sums = sums_at(volume_, row * plan_.rows.result_step * plan_.own_pitch()).data;
      for (Pixel entry{}; entry.row < geometry_.axes[0].patch; ++entry.row) {
        for (entry.column = 0; entry.column < patch_columns; ++entry.column, sums += plan_.own_step() * sum_size_) {
          visit(entry, first_.row + row, sums);
        }
      }
    }
  }

  // The sums over the windows of a row of single pixels' results.
  std::byte* windows_of(std::byte* pixels) const {
    if (plan_.rows.taps * plan_.columns.taps == 1) return pixels;
    std::memset(line_, 0, plan_.own_pitch() * sum_size_);
    for (i64 row = 0; row < plan_.rows.taps; ++row) {
      for (i64 column = 0; column < plan_.columns.taps; ++column) {
        const i64 first = row * plan_.rows.tap_step * plan_.own_pitch() + column * plan_.columns.tap_step;
        plan_.sums.add(sums_at(line_, 0), sums_at(pixels, first, plan_.columns.result_step), count_.column);
      }
    }
    return line_;
  }

  void store_volume() const {
    const Formula definition = formula();
    for_each_row([&](Pixel entry, i64 row, std::byte* sums) {
      store(windows_of(sums),
            elements_at(operands_[output_slot], definition.offset_of(image_, entry, {row, first_.column}),
                        side_->volume.spatial[1]),
            [&](i64 column) { return definition.output(image_, entry, {row, column}); });
    });
  }

  void pack_volume() const {
    const Formula definition = formula();
    const Axis& down = geometry_.axes[0].window;
    for_each_row([&](Pixel entry, i64 row, std::byte* sums) {
      const Pixel own{row, first_.column};
      const Pixel start = side_->is_second ? definition.shifted(own, entry) : own;
      // The window, as it slides over the task's columns.
      Axis across = geometry_.axes[1].window;
      across.input = count_.column;
      across.pad += start.column;
      for (i64 row_tap = 0; row_tap < down.taps; ++row_tap) {
        i64 position = start.row + down.pad - row_tap * down.dilation;
        if (position < 0 || take_from(position, down.stride) != 0 || position >= down.output) continue;
        for (i64 tap = 0; tap < across.taps; ++tap) {
          const auto [begin, end] = outputs_inside(across, tap);
          if (begin == end) continue;
          plan_.elements.add(sums_at(sums, begin * across.stride - across.pad + tap * across.dilation, across.stride),
                             elements_at(operands_[output_slot], definition.offset_of(image_, entry, {position, begin}),
                                         side_->volume.spatial[1]),
                             end - begin);
        }
      }
    });
  }

  const CpuPlan& plan_;
  const Geometry& geometry_;
  const Operands& operands_;
  i64 size_;
  i64 sum_size_;
  std::vector<i64> shifts_;
  std::byte* own_;
  std::byte* gradient_;
  std::byte* other_;
  std::byte* volume_;
  std::byte* line_;

  // The present task: its first result and how many it has, and its first own pixel.
  const Side* side_ = nullptr;
  i64 image_ = 0;
  Pixel first_{};
  Pixel count_{};
  Pixel corner_{};
};

}  // namespace

Verdict plan_vector(const Target& target, const Correlation& problem) {
  if (!is_supported(target.rows.set)) return lacks_instructions;
  const DType dtype = problem.first.dtype;
  const bool wide = dtype == DType::float64;
  CpuPlan plan{.sides = sides_of(problem),
               .dtype = dtype,
               .backward = is_backward(problem),
               .difference = problem.comparison.measure == Measure::difference,
               .kernels = target.kernels[int{wide}][static_cast<int>(problem.comparison.measure)],
               .elements = target.rows.of(dtype),
               .sums = target.rows.of(wide ? dtype : DType::float32)};
  // The widest vectors are listed first, and so win the tie.
  constexpr double terms_per_us = 20'000;
  const double terms = terms_of(problem);
  Schedule schedule{.on_host = [](const Operands& /*operands*/) {}, .estimate_us = terms / terms_per_us, .fast = true};
  if (element_count((plan.backward ? problem.first : problem.output).sizes) == 0) return std::vector{schedule};

  const auto& [down, across] = plan.sides.geometry.axes;
  for (const auto& [window, patch, patch_dilation] : {down, across}) {
    if (std::max<i64>({window.stride, span_of(window.taps, window.dilation), patch * patch_dilation}) > largest_extent)
      return needs_much_scratch;
  }
  plan.columns = cut_of(across, plan.backward, most_columns);
  // A task has more rows if the rows that it shares with its neighbours are many.
  const i64 fitting_rows = volume_bytes / plan.sums.sum_bytes / plan.entries() / plan.own_pitch();
  plan.rows =
      cut_of(down, plan.backward, std::clamp(fitting_rows, std::min(2 * down.window.taps, most_rows), most_rows));
  if (plan.scratch_bytes() > most_scratch_bytes) return needs_much_scratch;

  const i64 tasks = plan.sides.geometry.images * plan.sides.count * plan.rows.tiles() * plan.columns.tiles();
  schedule.on_host = [plan, tasks, cycles = terms / 4](const Operands& operands) {
    cpu::share_out(tasks, cycles, [&](cpu::Tasks& share) {
      Worker worker(plan, operands);
      while (const auto task = share.next()) worker.run(*task);
    });
  };
  return std::vector{schedule};
}

}  // namespace chanwise::correlation
