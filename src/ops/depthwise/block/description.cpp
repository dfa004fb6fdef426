// The description of a depthwise block. docs/problem-lines.md explains its fields.
#include <array>
#include <string>

#include "core/activation.h"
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

void gate_options(Fields& fields, std::string_view key, std::string_view first, std::optional<BlockGate>& gate) {
  if (!gate && fields.find(key) == nullptr) return;
  fields.choice(key, made(gate).activation, activation_names, std::nullopt);
  fields.flag(first, made(gate).gate_first);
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
  gate_options(fields, "gate_before", "gate_before_first", problem.gate_before);
  gate_options(fields, "gate", "gate_first", problem.gate);
}

void list_norm(Fields& fields, const Side& side, BlockNorm& norm, const Depthwise& convolution, bool forward) {
  const View& input = side.norm == before.norm ? convolution.input : convolution.output;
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
  depthwise::list_operands(fields, problem.convolution, format, problem.gate_before.has_value(),
                           problem.gate.has_value());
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
    if (auto& norm = problem.*side.norm) list_norm(fields, side, *norm, problem.convolution, is_forward(problem));
  }
  fields.view("gate_bias", problem.gate_bias, View::dense(format.dtype, {problem.convolution.weight.sizes[0]}));
}

std::optional<Block> in_pass(const Block& forward, std::string_view /*pass*/) {
  Block problem = forward;
  problem.convolution.pass = Pass::backward;
  problem.grad_input = forward.convolution.input;
  problem.grad_weight = forward.convolution.weight;
  if (problem.after && !problem.convolved) problem.convolved = problem.convolution.output;
  if (problem.gate) problem.gate_bias = forward.convolution.bias;
  for (const Side& side : {before, after}) {
    if (auto& norm = problem.*side.norm) norm->running_mean = norm->running_var = std::nullopt;
  }
  return problem;
}

// Beside a kink, one rounding would change a gradient altogether.
std::string_view draw_activation(Draw& draw, bool forward) {
  return forward ? draw.form.among({"identity", "relu", "relu6", "silu", "hswish", "sigmoid", "gelu"})
                 : draw.form.among({"identity", "silu", "gelu", "sigmoid"});
}

void draw_norm(Draw& draw, const std::string& name, bool forward) {
  draw.text << ' ' << name << '=' << draw_activation(draw, forward);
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

// Most have the small filters that the kernels take a gate with.
void draw_gated_block(Draw& draw) {
  const int rank = draw.form.among({1, 2, 2, 2, 2, 3});
  draw.text << " input=" << draw.images() << 'x' << 2 * draw.channels();
  for (int axis = 0; axis < rank; ++axis) draw.text << 'x' << draw.extent(rank == 1 ? 700 : rank == 2 ? 72 : 16);
  draw.padding(draw.per_axis("filter", rank, {1, 2, 3, 3, 3, 3, 5}));
  draw.maybe(8, "stride=2");
  draw.maybe(8, "dilation=2");
  draw.maybe(2, "bias=yes");
  draw.floating_type();
  const bool forward = !draw.maybe(2, "pass=backward");
  if (draw.form.one_in(6)) draw_norm(draw, "before", forward);
  draw.text << " gate=" << draw_activation(draw, forward);
  draw.maybe(2, "gate_first=yes");
  if (!forward) draw.maybe(2, "gate_bias=yes");
}

// Most are signals that the kernels take a gate with.
void draw_gated_signals(Draw& draw) {
  draw.text << " input=" << draw.images() << 'x' << 2 * draw.channels() << 'x' << draw.extent(700);
  draw.padding(draw.per_axis("filter", 1, {1, 3, 4, 9, 15, 31, 32}));
  draw.maybe(8, "stride=2");
  draw.maybe(2, "bias=yes");
  draw.floating_type();
  const bool forward = !draw.maybe(2, "pass=backward");
  draw.text << " gate_before=" << draw_activation(draw, forward);
  draw.maybe(2, "gate_before_first=yes");
  if (!draw.form.one_in(4)) draw_norm(draw, "after", forward);
}

void check_gates(const Block& problem) {
  const auto check = [](const std::optional<BlockGate>& gate, bool has_norm, const View& gated, std::size_t axis) {
    if (!gate) return;
    validate(gate->activation);
    if (has_norm) throw InvalidArgument("each side of the convolution has a norm or a gate, not both");
    if (size_on(gated, axis).value_or(0) % 2 != 0) throw InvalidArgument("a gate needs an even number of channels");
  };
  check(problem.gate_before, problem.before.has_value(), problem.convolution.input, 1);
  check(problem.gate, problem.after.has_value(), problem.convolution.weight, 0);
  if (problem.gate_bias && !(problem.gate && is_backward(problem)))
    throw InvalidArgument("only the backward pass of a gate after the convolution takes gate_bias");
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

Depthwise convolution_of(const Block& problem) {
  Depthwise convolution = problem.convolution;
  View& input = convolution.input;
  const Layout layout = layout_like(input);
  if (problem.gate_before) {
    input.sizes[1] /= 2;
    input = View::dense(input.dtype, input.sizes, layout);
  }
  if (problem.gate) {
    const Dims sizes = depthwise_output_sizes(input.sizes, convolution.weight.sizes, convolution.window);
    convolution.output = View::dense(input.dtype, sizes, layout);
  }
  return convolution;
}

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
  block::check_gates(problem);
  const Depthwise convolution = block::convolution_of(problem);
  validate(convolution);
  if (given.weight.sizes[0] != convolution.input.sizes[1])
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
  // Of a gate's input, the convolution counts one half.
  const double inputs = problem.gate_before ? (forward ? 0.5 : 1) : !is_trained(problem.before) ? 0 : forward ? 1 : 3;
  const int outputs = is_trained(problem.after) ? (forward ? 2 : 3) : int{problem.convolved.has_value()};
  Work work = work_of(block::convolution_of(problem));
  work.bytes +=
      inputs * bytes(problem.convolution.input) + (problem.gate ? -1 : outputs) * bytes(problem.convolution.output);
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
              "after_epsilon after_weight after_bias after_running_mean after_dtype convolved mean gate_before "
              "gate_before_first gate gate_first "
              "gate_bias dtype layout",
          .options = block::options,
          .shapes = block::shapes,
          .gradients = "backward",
          .in_pass = block::in_pass,
          .draws = {block::draw_block, block::draw_block, block::draw_gated_block, block::draw_gated_signals}};
}

}  // namespace chanwise
