// What a restatement is written with: passes and copies on operands and scratch memory, joined into one schedule.
#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "ops/depthwise/forms.h"
#include "ops/shared/copy.h"
#include "ops/shared/steps.h"

namespace chanwise::depthwise::restate {

/// Some of a tensor's places along one axis.
Located narrowed(Located tensor, std::size_t axis, i64 first, i64 count);

/// A pass on a GPU that is not transposed, as `adjoint_of` allows it. The filter is in the order of correlation, and
/// the padding may be negative.
struct Convolution {
  Pass pass = Pass::forward;
  Located input;
  Located weight;
  Located output;
  std::optional<Located> bias;
  std::optional<Located> residual;
  Window window;  // expanded
  PaddingMode padding_mode = PaddingMode::zeros;
  Epilogue epilogue;

  static Convolution of(const Depthwise& problem);
  [[nodiscard]] Depthwise problem() const;

  [[nodiscard]] std::size_t rank() const { return input.view.sizes.size() - 2; }
  [[nodiscard]] i64 filters() const { return weight.view.sizes[0]; }
  [[nodiscard]] i64 multiplier() const { return filters() / input.view.sizes[1]; }
  [[nodiscard]] DType dtype() const { return weight.view.dtype; }
  [[nodiscard]] bool has_full_bias() const { return bias && bias->view.sizes.size() > 1; }
  /// The image that it writes, unless it is a weight gradient.
  [[nodiscard]] Located& result() { return pass == Pass::grad_input ? input : output; }
};

/// The pass with some of its filter's taps on one spatial axis.
Convolution taps_of(Convolution pass, std::size_t axis, i64 first, i64 count);

/// The pass on some of its channels, counted on the side that has fewer.
Convolution channels_of(Convolution pass, i64 first, i64 count);

/// The same filter with its taps in the opposite order.
Located mirrored(Located weight);

/// The type of a sum of such elements, which a result keeps until it is complete.
inline DType sum_type(DType dtype) { return size_of(dtype) < 4 ? DType::float32 : dtype; }

class Composer;

/// Adds the steps that make up the pass, or none if it does not apply.
struct Restatement {
  std::string_view name;
  void (*compose)(Convolution pass, Composer& composer);
};

class Composer {
 public:
  /// The passes go to `plan`, as they are or by the `restatements`, each of which can use those after it.
  Composer(Planner plan, Forms forms, std::span<const Restatement> restatements, const Request& request);

  /// For the steps that follow.
  Located scratch(const View& dense);

  void run(const Convolution& pass);
  void copy(const Located& from, const Located& to);
  void fill(const Located& tensor, double value);

  /// Another operator's problem, whose first operands are these.
  template <class Kind>
  void run(const Kind& problem, std::initializer_list<const Located*> operands,
           Precision precision = Precision::standard) {
    if (!failed_) add(bound(plan_step(problem, {}, step_request(), {}, precision), operands));
  }

  /// The planner's own time for a pass, unless it refuses.
  [[nodiscard]] std::optional<double> estimate_us(const Convolution& pass) const;

  /// The best of the restatements, if that takes less than `rival_us`. Its scratch memory may exceed the limit.
  [[nodiscard]] std::optional<Schedule> restated(const Convolution& pass, double rival_us) const;

 private:
  struct Planned {
    Depthwise problem;
    std::size_t workspace_limit;
    std::optional<Schedule> schedule;
  };

  [[nodiscard]] Request step_request() const;
  [[nodiscard]] std::optional<Schedule> as_given(const Convolution& pass) const;
  [[nodiscard]] std::optional<Schedule> bound(std::optional<Schedule> step,
                                              std::initializer_list<const Located*> operands) const;
  void add(std::optional<Schedule> step);

  Planner plan_;
  Forms forms_;
  std::span<const Restatement> restatements_;
  Request request_;
  // Slices, pieces and channels are mostly the same pass, so the inner composers share what has been planned.
  std::shared_ptr<std::vector<Planned>> planned_ = std::make_shared<std::vector<Planned>>();
  std::size_t scratch_bytes_ = 0;
  double rival_us_ = 0;
  Schedule schedule_;
  bool failed_ = false;
};

/// Whether a restatement could be much faster than a schedule of this estimate.
bool is_poor(const Depthwise& problem, double estimate_us, const Gpu& gpu);

}  // namespace chanwise::depthwise::restate
