// The description of a batch norm. docs/problem-lines.md explains its fields.
#include <array>
#include <string>

#include "core/fields.h"
#include "ops/draw.h"
#include "ops/norm/problem.h"

namespace chanwise {
namespace {

using namespace norm;

constexpr std::array<std::string_view, 6> norm_passes{"forward",  "statistics", "apply",
                                                      "backward", "sums",       "grad_input"};

void options(Fields& fields, Norm& problem) {
  fields.choice("pass", problem.pass, norm_passes);
  fields.choice("activation", problem.activation, activation_names);
  const Normed usual;
  fields.flag("frozen", problem.main.frozen);
  fields.real("momentum", problem.main.momentum, usual.momentum);
  fields.real("epsilon", problem.main.epsilon, usual.epsilon);
  bool has_branch = problem.branch.has_value();
  fields.flag("branch", has_branch);
  if (!has_branch) return;
  Normed& branch = made(problem.branch);
  fields.flag("branch_frozen", branch.frozen);
  fields.real("branch_momentum", branch.momentum, usual.momentum);
  fields.real("branch_epsilon", branch.epsilon, usual.epsilon);
}

// An operand that needs no NAME=yes if it is `implied`.
void list_view(Fields& fields, Slot slot, std::optional<View>& view, const View& usual, bool implied = false) {
  if (implied) return fields.view(roles[slot].name, made(view), usual);
  fields.view(roles[slot].name, view, usual);
}

void list_side(Fields& fields, const Norm& problem, Normed& norm, Slot first, const View& image) {
  const DType sum = sum_type_of(image.dtype);
  const i64 channels = image.sizes[1];
  const DType dtype = fields.dtype(first == 0 ? "parameter_dtype" : "branch_parameter_dtype", any_parameter(norm), sum);
  const View vector = View::dense(dtype, {channels});
  fields.view(roles[first + input_slot].name, norm.input, image);
  fields.view(roles[first + moments_slot].name, norm.moments, View::dense(sum, {4, channels}));
  list_view(fields, first + weight_slot, norm.weight, vector);
  list_view(fields, first + bias_slot, norm.bias, vector);
  list_view(fields, first + running_mean_slot, norm.running_mean, vector, norm.frozen && has_statistics(problem));
  if (norm.running_mean) list_view(fields, first + running_var_slot, norm.running_var, vector, true);
  if (!is_forward(problem) && !norm.frozen) {
    list_view(fields, first + correction_slot, norm.correction, View::dense(sum, {2, channels}), true);
  }
  if (has_grad_input(problem)) list_view(fields, first + grad_input_slot, norm.grad_input, image, true);
  list_view(fields, first + grad_weight_slot, norm.grad_weight, vector);
  list_view(fields, first + grad_bias_slot, norm.grad_bias, vector);
}

void shapes(Fields& fields, Norm& problem, Format format) {
  const Dims input = fields.sizes("input", problem.main.input.sizes);
  if (input.size() < 2) throw InvalidArgument("input must have an axis of images and one of channels");
  const View image = format.dense(input);
  list_side(fields, problem, problem.main, 0, image);
  if (problem.branch) list_side(fields, problem, *problem.branch, branch_slots, image);
  if (const auto parts = fields.count("parts", problem.parts ? size_on(*problem.parts, 1) : std::nullopt, 0)) {
    const View usual = View::dense(sum_type_of(format.dtype), {is_forward(problem) ? 3 : 2, *parts, input[1]});
    list_view(fields, parts_slot, problem.parts, usual, true);
  } else if (problem.pass != NormPass::statistics) {
    list_view(fields, output_slot, problem.output, image, true);
  }
  list_view(fields, mean_slot, problem.mean, View::dense(format.dtype, {input[0], input[1]}));
  list_view(fields, residual_slot, problem.residual, image);
  list_view(fields, grad_residual_slot, problem.grad_residual, image);
}

std::optional<Norm> in_pass(const Norm& forward, std::string_view /*pass*/) {
  if (forward.pass != NormPass::forward) return std::nullopt;
  Norm problem = forward;
  problem.pass = NormPass::backward;
  problem.grad_residual = problem.residual;
  for (Normed* norm : {&problem.main, problem.branch ? &*problem.branch : nullptr}) {
    if (norm == nullptr) continue;
    norm->grad_input = norm->input;
    norm->grad_weight = norm->weight;
    norm->grad_bias = norm->bias;
    norm->weight = norm->bias = norm->running_mean = norm->running_var = std::nullopt;
    if (!norm->frozen) norm->correction = View::dense(norm->moments.dtype, {2, norm->input.sizes[1]});
  }
  return problem;
}

// Of the fields that start with `prefix`. Only the sums or the statistics take parameters.
void draw_side(Draw& draw, const std::string& prefix, std::initializer_list<const char*> parameters,
               std::string_view dtype) {
  const bool frozen = draw.maybe(4, prefix + "frozen=yes");
  bool any = false;
  for (const std::string name : parameters) {
    if ((frozen && name == "running_mean") || draw.form.one_in(4)) continue;
    draw.text << ' ' << prefix << name << "=yes";
    any = true;
  }
  if (any) draw.maybe(3, prefix + "parameter_dtype=" + std::string(dtype));
}

template <bool Forward>
void draw_norm(Draw& draw) {
  draw.input(static_cast<int>(draw.form.between(0, 3)));
  const std::string_view dtype = draw.pick("dtype", {"float16", "bfloat16", "bfloat16", "float32", "float64"});
  const std::string_view pass = Forward ? draw.pick("pass", {"forward", "forward", "forward", "statistics", "apply"})
                                        : draw.pick("pass", {"backward", "backward", "backward", "sums", "grad_input"});
  const bool is_second = pass == "apply" || pass == "grad_input";
  for (const char* prefix : {"", "branch_"}) {
    if (*prefix != 0 && !draw.maybe(4, "branch=yes")) break;
    if (is_second) {
      draw_side(draw, prefix, {}, dtype);
    } else if (Forward) {
      draw_side(draw, prefix, {"weight", "bias", "running_mean"}, dtype);
    } else {
      draw_side(draw, prefix, {"grad_weight", "grad_bias"}, dtype);
    }
  }
  if ((pass == "statistics" || pass == "sums") && draw.form.one_in(3)) {
    draw.text << " parts=" << draw.size.between(1, 300);
  } else if (pass != "statistics") {
    draw.pick_activation([](Activation activation) { return Forward || is_smooth(activation); });
    draw.maybe(4, "mean=yes");
    if (draw.maybe(3, "residual=yes") && !Forward && !is_second) draw.maybe(2, "grad_residual=yes");
  }
}

}  // namespace

template <>
Description<Norm> description_of() {
  return {.name = "norm",
          .roles = roles,
          .keys =
              "pass input parts activation frozen momentum epsilon weight bias running_mean grad_weight grad_bias "
              "parameter_dtype mean residual grad_residual branch branch_frozen branch_momentum branch_epsilon "
              "branch_weight branch_bias branch_running_mean branch_grad_weight branch_grad_bias "
              "branch_parameter_dtype dtype layout",
          .options = options,
          .shapes = shapes,
          .gradients = "backward",
          .in_pass = in_pass,
          .draws = {draw_norm<true>, draw_norm<false>}};
}

}  // namespace chanwise
