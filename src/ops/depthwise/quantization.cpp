#include "ops/depthwise/quantization.h"

#include <cmath>
#include <string>

namespace chanwise::depthwise {
namespace {

constexpr i64 most_taps = (1 << 17) - 1;  // whose sum always fits in int32

void check_scale(const std::string& name, double scale) {
  if (!std::isfinite(scale) || scale <= 0) {
    throw InvalidArgument(name + " must be finite and positive, but is " + real_text(scale));
  }
}

}  // namespace

void validate_quantized(const Depthwise& problem) {
  const Activation activation = problem.epilogue.activation;
  if (problem.pass != Pass::forward) throw InvalidArgument("int8 has only the forward pass");
  if (problem.regions) throw InvalidArgument("int8 takes no regions");
  if (problem.epilogue != Epilogue{.activation = activation}) {
    throw InvalidArgument("int8 takes no alpha, beta, gamma or derivative");
  }
  chanwise::validate(activation);
  if (!takes_int8(activation)) {
    std::string names;
    for (std::size_t index = 0; index < activation_names.size(); ++index) {
      if (takes_int8(static_cast<Activation>(index)))
        names.append(index == 0 ? "" : ", ").append(activation_names[index]);
    }
    throw InvalidArgument("in int8, activation must be " + names.replace(names.rfind(','), 1, " or"));
  }
  const bool gives_sums = problem.output.dtype == DType::int32;
  if (gives_sums &&
      (problem.quantization != Quantization{} || problem.residual || activation != Activation::identity)) {
    throw InvalidArgument("an int32 output takes no scales, residual or activation");
  }
  for (const auto& [name, field] : scale_fields) check_scale(std::string(name), problem.quantization.*field);
  if (element_count(Dims(std::span(problem.weight.sizes).subspan(2))) > most_taps) {
    throw InvalidArgument("an int8 filter must have fewer than 2^17 taps, or its sum could overflow");
  }
  expect({"output", &problem.output}, gives_sums ? DType::int32 : DType::int8, problem.output.sizes);
  if (problem.bias) expect({"bias", &*problem.bias}, DType::int32, {problem.weight.sizes[0]});
}

void check_weight_scales(const Depthwise& problem, const Operands& operands) {
  const auto& scales = problem.quantization.weight_scales;
  for (i64 filter = 0; scales && filter < scales->sizes[0]; ++filter) {
    const float scale = static_cast<const float*>(operands[weight_scales_slot])[filter * step_of(*scales, 0)];
    if (!std::isnormal(scale) || scale < 0) check_scale("the scale of filter " + std::to_string(filter), scale);
  }
}

void add_quantization(const Depthwise& problem, Launch& launch) {
  launch.kernel.add({{"Result", result_type(problem)}});
  launch.pointers.push_back(weight_scales_slot);
}

}  // namespace chanwise::depthwise
