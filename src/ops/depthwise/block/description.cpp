// The description of a depthwise block. docs/problem-lines.md explains its fields.
#include <array>
#include <string>

#include "core/fields.h"
#include "ops/depthwise/block/problem.h"
#include "ops/depthwise/problem.h"
#include "ops/draw.h"

namespace chanwise {
namespace block {
namespace {

struct Keys {
  std::string_view frozen, momentum, epsilon, dtype;
};

Keys keys_of(const Side& side) {
  if (side.norm == before.norm) return {"before_frozen", "before_momentum", "before_epsilon", "before_dtype"};
  return {"after_frozen", "after_momentum", "after_epsilon", "after_dtype"};
}

void options(Fields& fields, Block& problem) {
  bool backward = is_backward(problem);
  fields.choice("pass", backward, direction_names);
  if (backward && is_forward(problem)) problem.convolution.pass = Pass::backward;
  fields.window(problem.convolution.window, /*allows_same=*/true);
  for (const Side& side : {before, after}) {
    if (!(problem.*side.norm) && fields.find(side.name) == nullptr) continue;
    BlockNorm& norm = made(problem.*side.norm);
    const BlockNorm usual;
    const Keys keys = keys_of(side);
    fields.choice(side.name, norm.activation, activation_names, std::nullopt);
    fields.flag(keys.frozen, norm.frozen);
    fields.real(keys.momentum, norm.momentum, usual.momentum);
    fields.real(keys.epsilon, norm.epsilon, usual.epsilon);
  }
}

void list_norm(Fields& fields, const Side& side, BlockNorm& norm, const View& input, bool forward) {
  const DType sum = input.dtype == DType::float64 ? input.dtype : DType::float32;
  View known;
  for (const auto* view : {&norm.running_var, &norm.running_mean, &norm.bias, &norm.weight}) {
    if (*view) known = **view;
  }
  const View vector = View::dense(fields.dtype(keys_of(side).dtype, known, sum), {input.sizes[1]});
  fields.view(roles[side.moments].name, norm.moments, View::dense(sum, {4, input.sizes[1]}));
  fields.view(roles[side.weight].name, norm.weight, vector);
  fields.view(roles[side.bias].name, norm.bias, vector);
  if (forward && norm.frozen) {
    fields.view(roles[side.running_mean].name, made(norm.running_mean), vector);
  } else {
    fields.view(roles[side.running_mean].name, norm.running_mean, vector);
  }
  if (norm.running_mean) fields.view(roles[side.running_var].name, made(norm.running_var), vector);
}

void shapes(Fields& fields, Block& problem, Format format) {
  description_of<Depthwise>().shapes(fields, problem.convolution, format);
  const Dims& output = problem.convolution.output.sizes;
  if (is_backward(problem)) {
    fields.view("grad_input", made(problem.grad_input), format.dense(problem.convolution.input.sizes));
    fields.view("grad_weight", made(problem.grad_weight), View::dense(format.dtype, problem.convolution.weight.sizes));
  }
  if (is_backward(problem) && problem.after) {
    fields.view("convolved", made(problem.convolved), format.dense(output));
  } else {
    fields.view("convolved", problem.convolved, format.dense(output));
  }
  fields.view("mean", problem.mean, View::dense(format.dtype, {output[0], output[1]}));
  for (const Side& side : {before, after}) {
    if (auto& norm = problem.*side.norm) list_norm(fields, side, *norm, problem.convolution.input, is_forward(problem));
  }
}

std::optional<Block> in_pass(const Block& forward, std::string_view /*pass*/) {
  Block problem = forward;
  problem.convolution.pass = Pass::backward;
  problem.grad_input = forward.convolution.input;
  problem.grad_weight = forward.convolution.weight;
  if (problem.after && !problem.convolved) problem.convolved = problem.convolution.output;
  for (const Side& side : {before, after}) {
    if (auto& norm = problem.*side.norm) norm->running_mean = norm->running_var = std::nullopt;
  }
  return problem;
}

void draw_norm(Draw& draw, const std::string& name, bool forward) {
  // Beside a kink, one rounding would change a gradient altogether.
  draw.text << ' ' << name << '='
            << (forward ? draw.form.among({"identity", "relu", "relu6", "silu", "hswish", "sigmoid"})
                        : draw.form.among({"identity", "silu", "gelu", "sigmoid"}));
  const bool frozen = draw.maybe(4, name + "_frozen=yes");
  if (!draw.form.one_in(4)) draw.text << ' ' << name << "_weight=yes " << name << "_bias=yes";
  if (forward && !frozen) draw.maybe(2, name + "_running_mean=yes");
}

void draw_block(Draw& draw) {
  const int rank = draw.form.among({1, 2, 2, 2, 2, 3});
  draw.input(rank);
  draw.padding(draw.per_axis("filter", rank, {1, 2, 3, 3, 3, 5, 7}));
  draw.steps("stride", rank);
  draw.maybe(8, "dilation=2");
  draw.maybe(3, "bias=yes");
  draw.floating_type();
  const bool forward = !draw.maybe(2, "pass=backward");
  if (!draw.form.one_in(4)) draw_norm(draw, "before", forward);
  if (draw.form.one_in(6)) return;
  draw_norm(draw, "after", forward);
  draw.maybe(3, "mean=yes");
  if (forward) draw.maybe(2, "convolved=yes");
}

void check_norm(const Block& problem, const Side& side, const View& input) {
  const std::optional<BlockNorm>& given = problem.*side.norm;
  if (!given) return;
  const BlockNorm& norm = *given;
  if (is_backward(problem) && (norm.running_mean || norm.running_var))
    throw InvalidArgument("the backward pass takes no running statistics");
  Norm step = step_of(norm, is_forward(problem) ? NormPass::statistics : NormPass::sums, input);
  if (is_backward(problem)) step.output = input;
  try {
    description_of<Norm>().check(step);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument("the norm " + std::string(side.name) + ": " + error.what());
  }
}

}  // namespace

Norm step_of(const BlockNorm& norm, NormPass pass, const View& input) {
  Norm step{.pass = pass,
            .main = {.input = input,
                     .moments = norm.moments,
                     .frozen = norm.frozen,
                     .momentum = norm.momentum,
                     .epsilon = norm.epsilon},
            .activation = norm.activation};
  Normed& main = step.main;
  if (pass == NormPass::statistics) {
    std::tie(main.weight, main.bias, main.running_mean, main.running_var) =
        std::tie(norm.weight, norm.bias, norm.running_mean, norm.running_var);
  }
  if (pass == NormPass::sums) std::tie(main.grad_weight, main.grad_bias) = std::tie(norm.weight, norm.bias);
  if (pass >= NormPass::backward && !norm.frozen)
    main.correction = View::dense(norm.moments.dtype, {2, input.sizes[1]});
  return step;
}

}  // namespace block

void validate(const DepthwiseBlock& problem) {
  const Depthwise& given = problem.convolution;
  const Depthwise plain{.pass = block::is_forward(problem) ? Pass::forward : Pass::backward,
                        .input = given.input,
                        .weight = given.weight,
                        .output = given.output,
                        .bias = given.bias,
                        .window = given.window};
  if (given != plain) throw InvalidArgument("a block's convolution takes no option but a window and a bias");
  if (!is_floating(given.input.dtype)) throw InvalidArgument("input must have a floating-point dtype");
  validate(given);
  if (given.weight.sizes[0] != given.input.sizes[1])
    throw InvalidArgument("weight must have one filter for each channel");
  if (given.bias && given.bias->sizes.size() != 1) throw InvalidArgument("bias must have one axis");
  for (const auto* gradient : {&problem.grad_input, &problem.grad_weight}) {
    if (gradient->has_value() != block::is_backward(problem))
      throw InvalidArgument("the backward pass, and only that, has grad_input and grad_weight");
  }
  if (!problem.after && (problem.convolved || problem.mean))
    throw InvalidArgument("convolved and mean need a norm after the convolution");
  if (problem.after && block::is_backward(problem) && !problem.convolved) throw InvalidArgument("convolved is missing");
  block::check_norm(problem, block::before, given.input);
  block::check_norm(problem, block::after, given.output);
}

// The passes over its images that no schedule can spare.
Work work_of(const DepthwiseBlock& problem) {
  const auto bytes = [](const View& view) {
    return static_cast<double>(element_count(view.sizes)) * size_of(view.dtype);
  };
  const auto is_trained = [](const std::optional<BlockNorm>& norm) { return norm && !norm->frozen; };
  const bool forward = block::is_forward(problem);
  const int inputs = !is_trained(problem.before) ? 0 : forward ? 1 : 3;
  const int outputs = is_trained(problem.after) ? (forward ? 2 : 3) : int{problem.convolved.has_value()};
  Work work = work_of(problem.convolution);
  work.bytes += inputs * bytes(problem.convolution.input) + outputs * bytes(problem.convolution.output);
  return work;
}

std::span<const Algorithm<DepthwiseBlock>> algorithms_for(const DepthwiseBlock& /*problem*/) {
  using enum Device::Kind;
  static constexpr auto list = std::to_array<Algorithm<DepthwiseBlock>>({
      {"block_separate", cpu, {.batch_invariant = true}, block::plan_in_slabs},
      {"reference", cpu, {.batch_invariant = true}, block::plan_reference},
      {"block_fused", cuda, {}, block::plan_fused},
      {"block_separate", cuda, {.batch_invariant = true}, block::plan_separate},
  });
  return list;
}

template <>
Description<DepthwiseBlock> description_of() {
  return {.name = "depthwise_block",
          .roles = block::roles,
          .keys =
              "pass input filter stride dilation padding bias before before_frozen before_momentum before_epsilon "
              "before_weight before_bias before_running_mean before_dtype after after_frozen after_momentum "
              "after_epsilon after_weight after_bias after_running_mean after_dtype convolved mean dtype layout",
          .options = block::options,
          .shapes = block::shapes,
          .gradients = "backward",
          .in_pass = block::in_pass,
          .draws = {block::draw_block, block::draw_block}};
}

}  // namespace chanwise
