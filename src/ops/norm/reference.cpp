// The definition, in float64 on the CPU, a channel at a time: what every other algorithm is tested against.
#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

#include "core/activation.h"
#include "core/element.h"
#include "ops/norm/algorithms.h"
#include "ops/norm/definition.h"
#include "ops/shared/epilogue.h"
#include "ops/shared/momentum.h"

namespace chanwise::norm {
namespace {

// A sum of a whole channel's terms, whose own rounding errors would exceed those of the float64 kernels.
class Total {
 public:
  void operator+=(double term) { sum_ += term; }
  operator double() const { return static_cast<double>(sum_); }  // NOLINT(google-explicit-constructor)

 private:
  long double sum_ = 0;
};

class Channel {
 public:
  Channel(const Norm& problem, const Operands& data)
      : problem_(problem), views_(operands_of(problem)), sides_(sides_of(problem)), data_(data) {}

  void run(i64 channel) {
    channel_ = channel;
    for (const Side& side : sides_) {
      if (has_statistics(problem_)) take_statistics(side);
      if (has_sums(problem_)) take_sums(side);
      if (has_grad_input(problem_)) write_gradient(side);
    }
    if (has_apply(problem_)) apply();
    for (i64 at = 0; problem_.grad_residual && at < shape_.values(); ++at) set(grad_residual_slot, at, gradient(at));
  }

 private:
  // `at` counts the channel's elements in the operand, whichever axes that has.
  [[nodiscard]] i64 offset(Slot slot, i64 at) const {
    const View& view = *views_[slot].view;
    if (slot == mean_slot) return at * step_of(view, 0) + channel_ * step_of(view, 1);
    if (roles[slot].axes.batch) {
      return at / shape_.pixels * step_of(view, 0) + channel_ * step_of(view, 1) +
             pixel_offset(view, at % shape_.pixels);
    }
    return roles[slot].axes.channel ? channel_ * step_of(view, 0) : at * shape_.channels + channel_;
  }
  [[nodiscard]] bool has(Slot slot) const { return views_[slot].view != &absent_view(); }
  [[nodiscard]] double get(Slot slot, i64 at = 0, double absent = 0) const {
    return has(slot) ? read_element(views_[slot].view->dtype, data_[slot], offset(slot, at)) : absent;
  }
  void set(Slot slot, i64 at, double value) const {
    if (has(slot)) write_element(views_[slot].view->dtype, data_[slot], offset(slot, at), value);
  }

  [[nodiscard]] i64 parts() const { return problem_.parts ? problem_.parts->sizes[1] : shape_.values(); }

  void take_statistics(const Side& side) const {
    const auto& [norm, first] = side;
    double mean = get(first + running_mean_slot), variance = get(first + running_var_slot);
    if (!norm.frozen) {
      // Without parts, each value is one.
      const auto count_of = [&](i64 at) { return get(parts_slot, at, 1); };
      const auto mean_of = [&](i64 at) { return problem_.parts ? get(parts_slot, parts() + at) : get(side.first, at); };
      Total count, sum, squares;
      for (i64 at = 0; at < parts(); ++at) count += count_of(at), sum += count_of(at) * mean_of(at);
      const double batch_mean = count > 0 ? sum / count : 0;
      for (i64 at = 0; at < parts(); ++at) {
        squares += get(parts_slot, 2 * parts() + at) + count_of(at) * std::pow(mean_of(at) - batch_mean, 2);
      }
      if (count > 0) {
        const double momentum = momentum_of(norm.momentum, std::bit_cast<double>(data_[momentum_slot]));
        set(first + running_mean_slot, 0, mean + momentum * batch_mean - momentum * mean);
        set(first + running_var_slot, 0, variance + momentum * squares / (count - 1) - momentum * variance);
      }
      mean = batch_mean;
      variance = count > 0 ? squares / count : 0;
    }
    const double inverse = 1 / std::sqrt(variance + norm.epsilon);
    set(first + moments_slot, mean_row, mean);
    set(first + moments_slot, inverse_row, inverse);
    set(first + moments_slot, scale_row, get(first + weight_slot, 0, 1) * inverse);
    set(first + moments_slot, shift_row, get(first + bias_slot) - mean * get(first + moments_slot, scale_row));
  }

  [[nodiscard]] double argument(i64 at) const {
    double v = get(residual_slot, at);
    for (const auto& [norm, first] : sides_) {
      v += get(first + input_slot, at) * get(first + moments_slot, scale_row) + get(first + moments_slot, shift_row);
    }
    return v;
  }

  void apply() const {
    for (i64 image = 0; image < shape_.images; ++image) {
      Total sum;
      for (i64 at = image * shape_.pixels; at < (image + 1) * shape_.pixels; ++at) {
        set(output_slot, at, activate(problem_.activation, argument(at)));
        sum += get(output_slot, at);
      }
      set(mean_slot, image, sum / static_cast<double>(shape_.pixels));
    }
  }

  // Of the activation's argument. Where a clamp is flat, it is 0 whatever the output's is.
  [[nodiscard]] double gradient(i64 at) const {
    const double slope = derivative_of(problem_.activation, argument(at));
    if (slope == 0 && traits_of(problem_.activation).is_clamp) return 0;
    return slope * (get(output_slot, at) + get(mean_slot, at / shape_.pixels) / static_cast<double>(shape_.pixels));
  }

  void take_sums(const Side& side) const {
    const Slot first = side.first, moments = first + moments_slot;
    const double mean = get(moments, mean_row), inverse = get(moments, inverse_row);
    Total sum, centered;
    for (i64 at = 0; at < parts(); ++at) {
      const double term = problem_.parts ? get(parts_slot, at) : gradient(at);
      sum += term;
      centered += problem_.parts ? get(parts_slot, parts() + at) : term * (get(first + input_slot, at) - mean);
    }
    set(first + grad_bias_slot, 0, sum);
    set(first + grad_weight_slot, 0, centered * inverse);
    const double share = shape_.values() > 0 ? -get(moments, scale_row) / static_cast<double>(shape_.values()) : 0;
    set(first + correction_slot, slope_row, share * inverse * inverse * centered);
    set(first + correction_slot, offset_row, share * sum - get(first + correction_slot, slope_row) * mean);
  }

  void write_gradient(const Side& side) const {
    const Slot first = side.first, correction = first + correction_slot;
    for (i64 at = 0; at < shape_.values(); ++at) {
      const double through_statistics =
          has(correction) ? get(first + input_slot, at) * get(correction, slope_row) + get(correction, offset_row) : 0;
      set(first + grad_input_slot, at, gradient(at) * get(first + moments_slot, scale_row) + through_statistics);
    }
  }

  const Norm& problem_;
  std::vector<Operand> views_;
  std::vector<Side> sides_;
  const Operands& data_;
  Shape shape_ = shape_of(problem_);
  i64 channel_ = 0;
};

}  // namespace

Verdict plan_reference(const Norm& problem, const Request& /*request*/) {
  constexpr double bytes_per_us = 50;
  const auto run = [problem](const Operands& operands) {
    Channel channel(problem, operands);
    for (i64 number = 0; number < problem.main.input.sizes[1]; ++number) channel.run(number);
  };
  return std::vector{Schedule{.on_host = run, .estimate_us = 1 + work_of(problem).bytes / bytes_per_us}};
}

}  // namespace chanwise::norm
