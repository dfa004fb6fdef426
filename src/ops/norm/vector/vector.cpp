// The CPU's planner, and its passes over the images. segments.h says how they are cut.
#include <array>
#include <cmath>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "core/element.h"
#include "ops/norm/algorithms.h"
#include "ops/norm/definition.h"
#include "ops/norm/vector/segments.h"
#include "ops/norm/vector/totals.h"
#include "runtime/cpu/threads.h"

namespace chanwise::norm {
namespace {

// One step of one call, as all its threads see it.
template <class T>
struct Step {
  const Norm& problem;
  const Operands& operands;
  const Segments& segments;
  const simd::Rows& rows;
  const Kernels<T>& kernels;

  [[nodiscard]] std::optional<Image> image(Slot slot) const {
    const View* const view = roles[slot].field(const_cast<Norm&>(problem), false);
    return view != nullptr ? std::optional(Image(*view, operands[slot], segments, rows)) : std::nullopt;
  }
  /// The numbers in one field of its parts.
  [[nodiscard]] i64 field_size() const { return segments.parts * segments.shape.channels; }
};

// One thread's tables and copies, and its tasks of each step.
template <class T>
class Worker {
 public:
  explicit Worker(const Step<T>& step) : step_(step) {}

  void start(i64 task) {
    part_ = task / segments_.tiles;
    tile_ = task % segments_.tiles;
    begin_ = part_ * segments_.per_task;
    end_ = std::min(begin_ + segments_.per_task, segments_.shape.images * segments_.per_image);
    first_ = segments_.at(tile_, begin_);
  }

  void take_statistics(int side, double* parts) {
    // The mean of the first segment is so near the task's that the squares hardly cancel.
    Buffer& pivots = means_[0];
    Buffer& copy = copies_[0];
    copy.fill(0);
    inputs_[side]->load(first_, copy.data());
    Totals centers = totals_of(copy);
    for (double& center : centers) center = static_cast<T>(center / static_cast<double>(first_.pixels));
    spread(pivots, [&](i64 channel) { return static_cast<T>(centers[channel]); });
    sums_[0].fill(0);
    sums_[1].fill(0);
    double count = 0;
    for (i64 number = begin_; number < end_; ++number) {
      const Segment segment = segments_.at(tile_, number);
      const T* const input = read(inputs_[side], segment, copy);
      pad(copy, segment, pivots);
      kernels_.add_deviations(input, pivots.data(), sums_[0].data(), sums_[1].data(), segment.count());
      count += static_cast<double>(segment.pixels);
    }
    const Totals sums = totals_of(sums_[0]), squares = totals_of(sums_[1]);
    store_field(parts, 0, [&](i64) { return count; });
    store_field(parts, 1, [&](i64 channel) { return centers[channel] + sums[channel] / count; });
    store_field(parts, 2, [&](i64 at) { return std::max(squares[at] - sums[at] * sums[at] / count, 0.0); });
  }

  void apply() {
    spread_affine();
    Totals totals{};
    sums_[0].fill(0);
    for (i64 number = begin_; number < end_; ++number) {
      const Segment segment = segments_.at(tile_, number);
      write(output_, segment, [&](T* output) { kernels_.activate(terms_of(segment), output, segment.count()); });
      if (!problem_.mean) continue;
      output_->add(segment, sums_[0].data());
      const i64 done = number % segments_.per_image + 1;
      if (done < segments_.per_image && done % summed_segments != 0) continue;
      totals = totals_of(sums_[0], totals);
      sums_[0].fill(0);
      for (i64 channel = 0; done == segments_.per_image && channel < segment.channels; ++channel) {
        write_element(problem_.mean->dtype, step_.operands[mean_slot], mean_offset(segment, channel),
                      std::exchange(totals[channel], 0) / static_cast<double>(segments_.shape.pixels));
      }
    }
  }

  void take_sums(const std::array<double*, 2>& parts) {
    spread_affine();
    for (int side = 0; side < sides_; ++side) spread_row(means_[side], side, moments_slot, mean_row);
    for (Buffer& sums : sums_) sums.fill(0);
    const std::optional<Image> of_residual = step_.image(grad_residual_slot);
    each_gradient([&](const Segment& segment, const Terms<T>& terms) {
      pad(gradient_, segment, zeros);
      for (int side = 0; side < sides_; ++side) {
        pad(copies_[side], segment, zeros);
        kernels_.add_gradient(gradient_.data(), terms.inputs[side], means_[side].data(), sums_[2 * side].data(),
                              sums_[2 * side + 1].data(), segment.count());
      }
      if (of_residual) of_residual->store(segment, gradient_.data());
    });
    for (int field = 0; field < 2 * sides_; ++field) {
      const Totals totals = totals_of(sums_[field]);
      store_field(parts[field / 2], field % 2, [&](i64 channel) { return totals[channel]; });
    }
  }

  void write_gradients() {
    spread_affine();
    const std::array corrected{updates_main(problem_), updates_branch(problem_)};
    const std::array results{step_.image(grad_input_slot), step_.image(branch_slots + grad_input_slot)};
    for (int side = 0; side < sides_; ++side) {
      if (corrected[side]) spread_row(slopes_[side], side, correction_slot, slope_row);
      if (corrected[side]) spread_row(offsets_[side], side, correction_slot, offset_row);
    }
    each_gradient([&](const Segment& segment, const Terms<T>& terms) {
      for (int side = 0; side < sides_; ++side) {
        write(results[side], segment, [&](T* result) {
          kernels_.correct(gradient_.data(), terms.scales[side], corrected[side] ? terms.inputs[side] : nullptr,
                           slopes_[side].data(), offsets_[side].data(), result, segment.count());
        });
      }
    });
  }

 private:
  struct alignas(64) Buffer : std::array<T, segment_length> {};
  using Totals = std::array<double, segment_length>;  // of the tile's channels
  static constexpr Buffer zeros{};

  void spread(Buffer& table, const auto& value_of) const {
    segments_.each_element(first_.channels, [&](i64 element, i64 channel) { table[element] = value_of(channel); });
  }
  [[nodiscard]] const T* row_of(int side, Slot slot, int row) const {
    return static_cast<const T*>(step_.operands[side * branch_slots + slot]) + row * segments_.shape.channels +
           first_.channel;
  }
  void spread_row(Buffer& table, int side, Slot slot, int row) const {
    spread(table, [numbers = row_of(side, slot, row)](i64 channel) { return numbers[channel]; });
  }
  void spread_affine() {
    for (int side = 0; side < sides_; ++side) spread_row(scales_[side], side, moments_slot, scale_row);
    const T *shift = row_of(0, moments_slot, shift_row), *other = row_of(sides_ - 1, moments_slot, shift_row);
    spread(shift_, [&](i64 channel) { return sides_ == 1 ? shift[channel] : shift[channel] + other[channel]; });
  }

  [[nodiscard]] Totals totals_of(const Buffer& sums, Totals totals = {}) const {
    segments_.each_element(first_.channels, [&](i64 element, i64 channel) { totals[channel] += sums[element]; });
    return totals;
  }
  void store_field(double* parts, int field, const auto& value_of) const {
    double* const own = parts + field * step_.field_size() + part_ * segments_.shape.channels + first_.channel;
    for (i64 channel = 0; channel < first_.channels; ++channel) own[channel] = value_of(channel);
  }
  [[nodiscard]] i64 mean_offset(const Segment& segment, i64 channel) const {
    return segment.image * mean_steps_[0] + (segment.channel + channel) * mean_steps_[1];
  }

  static const T* read(const std::optional<Image>& image, const Segment& segment, Buffer& copy) {
    if (!image) return nullptr;
    if (const void* own = image->in_place(segment)) return static_cast<const T*>(own);
    image->load(segment, copy.data());
    return copy.data();
  }
  void write(const std::optional<Image>& image, const Segment& segment, const auto& compute) {
    void* const own = image->in_place(segment);
    compute(own != nullptr ? static_cast<T*>(own) : result_.data());
    if (own == nullptr) image->store(segment, result_.data());
  }
  // Fills the last vector of a copy with values that add nothing to a sum.
  static void pad(Buffer& copy, const Segment& segment, const Buffer& neutral) {
    for (i64 at = segment.count(); at % segment_grain != 0; ++at) copy[at] = neutral[at];
  }

  Terms<T> terms_of(const Segment& segment) {
    return {.inputs = {read(inputs_[0], segment, copies_[0]), read(inputs_[1], segment, copies_[1])},
            .scales = {scales_[0].data(), scales_[1].data()},
            .shift = shift_.data(),
            .residual = read(residual_, segment, copies_[2]),
            .activation = static_cast<int>(problem_.activation)};
  }

  // Leaves the gradient of each segment's arguments in `gradient_`, for `use`.
  void each_gradient(const auto& use) {
    for (i64 number = begin_; number < end_; ++number) {
      const Segment segment = segments_.at(tile_, number);
      if (problem_.mean && (number == begin_ || segment.pixel == 0)) {
        for (i64 channel = 0; channel < segment.channels; ++channel) {
          const double whole =
              read_element(problem_.mean->dtype, step_.operands[mean_slot], mean_offset(segment, channel));
          result_[channel] = static_cast<T>(whole / static_cast<double>(segments_.shape.pixels));
        }
        spread(from_mean_, [&](i64 channel) { return result_[channel]; });
      }
      const Terms<T> terms = terms_of(segment);
      kernels_.differentiate(terms, read(output_, segment, gradient_), from_mean_.data(), gradient_.data(),
                             segment.count());
      use(segment, terms);
    }
  }

  std::array<Buffer, 2> scales_{}, means_{}, slopes_{}, offsets_{};
  Buffer shift_{}, from_mean_{}, gradient_{}, result_{};
  std::array<Buffer, 3> copies_{};  // of the inputs and the residual
  std::array<Buffer, 4> sums_{};

  const Step<T>& step_;
  const Norm& problem_ = step_.problem;
  const Segments& segments_ = step_.segments;
  const Kernels<T>& kernels_ = step_.kernels;
  std::array<std::optional<Image>, 2> inputs_{step_.image(input_slot), step_.image(branch_slots + input_slot)};
  std::optional<Image> residual_ = step_.image(residual_slot), output_ = step_.image(output_slot);
  std::array<i64, 2> mean_steps_{step_of(*view_in(problem_.mean), 0), step_of(*view_in(problem_.mean), 1)};
  i64 tile_ = 0, part_ = 0, begin_ = 0, end_ = 0;
  Segment first_{};
  int sides_ = problem_.branch ? 2 : 1;
};

template <class T>
void each_task(const Step<T>& step, const auto& run) {
  const Segments& segments = step.segments;
  const auto cycles = static_cast<double>(segments.shape.values() * segments.shape.channels);
  cpu::share_out(segments.parts * segments.tiles, cycles, [&](cpu::Tasks& tasks) {
    const auto worker = std::make_unique<Worker<T>>(step);
    while (const auto task = tasks.next()) {
      worker->start(*task);
      run(*worker);
    }
  });
}

template <class T>
void run_forward(const Step<T>& step) {
  const Norm& problem = step.problem;
  for (const Side& side : has_statistics(problem) ? sides_of(problem) : std::vector<Side>{}) {
    std::vector<double> parts = given_parts(problem, step.operands);
    if (!problem.parts && !side.norm.frozen) {
      parts.resize(3 * step.field_size());
      each_task(step, [&](Worker<T>& worker) { worker.take_statistics(side.first == 0 ? 0 : 1, parts.data()); });
    }
    finish_statistics(side, parts, step.operands);
  }
  if (has_apply(problem)) each_task(step, [](Worker<T>& worker) { worker.apply(); });
  if (!problem.mean || step.segments.shape.pixels > 0) return;
  const View& mean = *problem.mean;
  for (i64 at = 0; at < element_count(mean.sizes); ++at) {
    const i64 offset = at / mean.sizes[1] * step_of(mean, 0) + at % mean.sizes[1] * step_of(mean, 1);
    write_element(mean.dtype, step.operands[mean_slot], offset, NAN);
  }
}

template <class T>
void run_backward(const Step<T>& step) {
  const Norm& problem = step.problem;
  const std::vector<Side> sides = sides_of(problem);
  if (has_sums(problem) && (problem.grad_residual || std::ranges::any_of(sides, &Side::needs_sums))) {
    std::array<std::vector<double>, 2> parts{given_parts(problem, step.operands)};
    for (std::size_t side = 0; !problem.parts && side < sides.size(); ++side) parts[side].resize(2 * step.field_size());
    each_task(step, [&](Worker<T>& worker) { worker.take_sums({parts[0].data(), parts[1].data()}); });
    for (std::size_t side = 0; side < sides.size(); ++side) finish_sums(sides[side], parts[side], step.operands);
  }
  if (!has_grad_input(problem)) return;
  Operands operands = step.operands;
  if (problem.grad_residual) operands[output_slot] = operands[grad_residual_slot];
  each_task(Step<T>{after_sums(problem), operands, step.segments, step.rows, step.kernels},
            [](Worker<T>& worker) { worker.write_gradients(); });
}

}  // namespace

Verdict plan_vector(const Target& target, const Norm& problem) {
  if (!simd::is_supported(target.rows.set)) return lacks_instructions;
  const auto run = [&target, problem, segments = Segments(problem)](const Operands& operands) {
    const auto with = [&]<class T>(const Kernels<T>& kernels) {
      (is_forward(problem) ? run_forward<T> : run_backward<T>)({problem, operands, segments, target.rows, kernels});
    };
    problem.main.input.dtype == DType::float64 ? with(target.wide) : with(target.narrow);
  };
  // The widest vectors are listed first, and so win the tie.
  constexpr double bytes_per_us = 10'000;
  return std::vector{Schedule{.on_host = run, .estimate_us = work_of(problem).bytes / bytes_per_us, .fast = true}};
}

}  // namespace chanwise::norm
