#include "ops/depthwise/restate/composer.h"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "chanwise/pad.h"
#include "core/window.h"
#include "ops/shared/cost.h"

namespace chanwise::depthwise::restate {
namespace {

void advance(Located& tensor, std::size_t axis, i64 places) {
  const i64 bytes = places * step_of(tensor.view, axis) * size_of(tensor.view.dtype);
  tensor.offset += bytes;
  tensor.view.alignment = static_cast<int>(std::gcd(tensor.view.alignment, bytes));
}

std::optional<Located> located(const std::optional<View>& view, Slot slot) {
  return view ? std::optional(Located{*view, slot}) : std::nullopt;
}

std::optional<View> view_of(const std::optional<Located>& tensor) {
  return tensor ? std::optional(tensor->view) : std::nullopt;
}

const Located* if_present(const std::optional<Located>& tensor) { return tensor ? &*tensor : nullptr; }

}  // namespace

Located narrowed(Located tensor, std::size_t axis, i64 first, i64 count) {
  advance(tensor, axis, first);
  tensor.view.sizes[axis] = count;
  return tensor;
}

Convolution taps_of(Convolution pass, std::size_t axis, i64 first, i64 count) {
  pass.weight = narrowed(pass.weight, axis + 2, first, count);
  pass.window.pad_before[axis] -= first * pass.window.dilation[axis];
  return pass;
}

Convolution channels_of(Convolution pass, i64 first, i64 count) {
  const i64 channels = std::min(pass.input.view.sizes[1], pass.output.view.sizes[1]);
  const auto narrow = [&](Located& tensor, std::size_t axis) {
    const i64 each = tensor.view.sizes[axis] / channels;
    tensor = narrowed(tensor, axis, first * each, count * each);
  };
  narrow(pass.input, 1);
  narrow(pass.weight, 0);
  narrow(pass.output, 1);
  if (pass.bias) narrow(*pass.bias, pass.has_full_bias() ? 1 : 0);
  if (pass.residual) narrow(*pass.residual, 1);
  return pass;
}

Located mirrored(Located weight) {
  for (std::size_t axis = 2; axis < weight.view.sizes.size(); ++axis) {
    advance(weight, axis, weight.view.sizes[axis] - 1);
    weight.view.strides[axis] = -step_of(weight.view, axis);
  }
  return weight;
}

Convolution Convolution::of(const Depthwise& problem) {
  const Located weight{problem.weight, weight_slot};
  return {.pass = problem.pass,
          .input = {problem.input, input_slot},
          .weight = problem.mode == Mode::convolution ? mirrored(weight) : weight,
          .output = {problem.output, output_slot},
          .bias = located(problem.bias, bias_slot),
          .residual = located(problem.residual, residual_slot),
          .window = expanded(problem.window, problem.input.sizes.size() - 2),
          .padding_mode = problem.padding_mode,
          .epilogue = problem.epilogue};
}

Depthwise Convolution::problem() const {
  return {.pass = pass,
          .input = input.view,
          .weight = weight.view,
          .output = output.view,
          .bias = view_of(bias),
          .window = window,
          .padding_mode = padding_mode,
          .residual = view_of(residual),
          .epilogue = epilogue};
}

bool is_poor(const Depthwise& problem, double estimate_us, const Gpu& gpu) {
  // The copies take a few launches, and move the bytes two more times.
  constexpr double brief_us = 30;
  if (estimate_us < brief_us) return false;
  const Work work = work_of(problem);
  return estimate_us > brief_us + 4 * std::max(work.bytes / gpu.bytes_per_us, issue_us(work.multiply_adds, gpu));
}

Composer::Composer(Planner plan, Forms forms, std::span<const Restatement> restatements, const Request& request)
    : plan_(plan),
      forms_(forms),
      restatements_(restatements),
      request_{.gpu = request.gpu, .workspace_limit = request.workspace_limit} {}

Located Composer::scratch(const View& dense) {
  constexpr std::size_t most_bytes = std::size_t{1} << 38;  // whose slots still fit in an int
  const Located tensor{dense, workspace_slot_at(scratch_bytes_)};
  const std::size_t bytes = round_up<i64>(element_count(dense.sizes) * size_of(dense.dtype), workspace_grain);
  failed_ = failed_ || bytes > most_bytes - scratch_bytes_;
  if (!failed_) scratch_bytes_ += bytes;
  return tensor;
}

void Composer::run(const Convolution& pass) {
  if (failed_) return;
  std::optional<Schedule> step = as_given(pass);
  if (!step || is_poor(pass.problem(), step->estimate_us, *request_.gpu)) {
    const double left_us = rival_us_ - schedule_.estimate_us;
    if (auto other = restated(pass, step ? std::min(step->estimate_us, left_us) : left_us)) step = std::move(other);
  }
  if (step) schedule_.label = step->label;
  add(std::move(step));
}

void Composer::copy(const Located& from, const Located& to) {
  if (!failed_) add(plan_copy(from, to, request_));
}

void Composer::fill(const Located& tensor, double value) {
  Pad pad{.input = tensor.view, .output = tensor.view, .after = tensor.view.sizes, .value = value};
  for (std::size_t axis = 0; axis < pad.after.size(); ++axis) pad.input.sizes[axis] = 0;
  run(pad, {&tensor, &tensor});
}

std::optional<double> Composer::estimate_us(const Convolution& pass) const {
  const std::optional<Schedule> step = as_given(pass);
  return step ? std::optional(step->estimate_us) : std::nullopt;
}

std::optional<Schedule> Composer::restated(const Convolution& pass, double rival_us) const {
  std::optional<Schedule> best;
  for (std::size_t index = 0; index < restatements_.size(); ++index) {
    Composer inner(plan_, forms_, restatements_.subspan(index + 1), request_);
    inner.planned_ = planned_;
    inner.scratch_bytes_ = scratch_bytes_;
    inner.rival_us_ = best ? best->estimate_us : rival_us;
    restatements_[index].compose(pass, inner);
    if (!inner.failed_ && !inner.schedule_.launches.empty()) {
      best = std::move(inner.schedule_);
      best->label = std::string(restatements_[index].name) + (best->label.empty() ? "" : " ") + best->label;
      best->workspace_bytes = std::max(best->workspace_bytes, inner.scratch_bytes_);
    }
    if (pass.padding_mode != PaddingMode::zeros) break;  // which only the first takes
  }
  return best;
}

// Where the scratch memory leaves no room, the schedule only shows how many slices are needed.
Request Composer::step_request() const {
  if (scratch_bytes_ > request_.workspace_limit) return {.gpu = request_.gpu};
  return {.gpu = request_.gpu, .workspace_limit = request_.workspace_limit - scratch_bytes_};
}

std::optional<Schedule> Composer::as_given(const Convolution& pass) const {
  const Depthwise problem = pass.problem();
  const Request request = step_request();
  auto known = std::ranges::find_if(*planned_, [&](const Planned& one) {
    return one.workspace_limit == request.workspace_limit && one.problem == problem;
  });
  if (known == planned_->end()) {
    known = planned_->insert(known, {.problem = problem, .workspace_limit = request.workspace_limit});
    Verdict verdict = plan_ordinary(plan_, forms_, problem, request);
    if (auto* schedules = std::get_if<std::vector<Schedule>>(&verdict)) known->schedule = std::move(schedules->front());
  }
  return bound(known->schedule,
               {&pass.input, &pass.weight, &pass.output, if_present(pass.bias), if_present(pass.residual)});
}

// The step's own workspace follows the scratch memory.
std::optional<Schedule> Composer::bound(std::optional<Schedule> step,
                                        std::initializer_list<const Located*> operands) const {
  if (!step) return step;
  step->workspace_bytes += scratch_bytes_;
  for (Launch& launch : step->launches) {
    launch.shifts.resize(launch.pointers.size());
    for (std::size_t index = 0; Slot& slot : launch.pointers) {
      if (slot < 0) {
        slot += workspace_slot_at(scratch_bytes_) - workspace_slot;
      } else if (const Located* operand = slot < std::ssize(operands) ? std::data(operands)[slot] : nullptr) {
        slot = operand->slot;
        launch.shifts[index] += operand->offset;
      }
      ++index;
    }
  }
  return step;
}

void Composer::add(std::optional<Schedule> step) {
  failed_ = !step || schedule_.estimate_us + step->estimate_us >= rival_us_;
  if (failed_) return;
  std::ranges::move(step->launches, std::back_inserter(schedule_.launches));
  schedule_.workspace_bytes = std::max(schedule_.workspace_bytes, step->workspace_bytes);
  schedule_.estimate_us += step->estimate_us;
}

}  // namespace chanwise::depthwise::restate
