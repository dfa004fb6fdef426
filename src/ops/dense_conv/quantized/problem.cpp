#include "ops/dense_conv/quantized/problem.h"

#include <algorithm>
#include <string>

#include "core/activation.h"
#include "core/window.h"
#include "ops/dense_conv/problem.h"

namespace chanwise {
namespace dense_conv::quantized {
namespace {

constexpr i64 most_int8_terms = (1 << 17) - 1;  // whose sum always fits in int32

bool is_narrow_float(DType dtype) { return is_floating(dtype) && dtype != DType::float64; }

void check_dtype(std::string_view name, DType dtype, bool is_allowed, const char* allowed) {
  if (is_allowed) return;
  throw InvalidArgument(std::string(name) + " has dtype " + name_of(dtype, dtype_names) + ", but must have " + allowed);
}

Strides strides_in(const View& view) {
  return {step_of(view, 0), step_of(view, 1), {step_of(view, 2), step_of(view, 3)}};
}

AffineStrides affine_strides(const std::optional<View>& view) {
  return view ? AffineStrides{step_of(*view, 0), step_of(*view, 1)} : AffineStrides{};
}

template <const Target& On>
Verdict on_target(const QuantizedConv& problem, const Request& /*request*/) {
  return plan_vector(On, problem);
}

template <gemm::Engine With, bool Splits = false>
Verdict on_engine(const QuantizedConv& problem, const Request& request) {
  if (With == gemm::Engine::scalar || Splits == (problem.input.dtype == DType::float32)) {
    return plan_gemm(problem, request, With);
  }
  return Refusal{Reason::dtype, Splits ? "needs float32" : "needs int8, float16 or bfloat16"};
}

constexpr auto algorithms = std::to_array<Algorithm<QuantizedConv>>({
#ifdef __x86_64__
    {"vector_avx512", Device::Kind::cpu, {.batch_invariant = true}, on_target<avx512>},
    {"vector_avx2", Device::Kind::cpu, {.batch_invariant = true}, on_target<avx2>},
#endif
    {"vector_baseline", Device::Kind::cpu, {.batch_invariant = true}, on_target<baseline>},
    {"reference", Device::Kind::cpu, {.batch_invariant = true}, plan_reference},
    // No sum is made in parts, so the order of its terms depends on neither the batch nor the tile.
    {"depthwise", Device::Kind::cuda, {.batch_invariant = true}, plan_depthwise},
    {"gemm_sm90", Device::Kind::cuda, {.batch_invariant = true}, on_engine<gemm::Engine::warpgroup>},
    {"gemm_sm90_split", Device::Kind::cuda, {.precision = Precision::split}, on_engine<gemm::Engine::warpgroup, true>},
    {"gemm", Device::Kind::cuda, {.batch_invariant = true}, on_engine<gemm::Engine::warp>},
    {"gemm_split", Device::Kind::cuda, {.precision = Precision::split}, on_engine<gemm::Engine::warp, true>},
    {"direct", Device::Kind::cuda, {.batch_invariant = true}, on_engine<gemm::Engine::scalar>},
});

}  // namespace

Dims output_sizes(const Dims& input, const Dims& weight, const Window& window) {
  check_image(input);
  const std::string named = "weight (" + join(weight) + ") ";
  if (weight.size() != 4) throw InvalidArgument(named + "must be filters x channels of a group x 2 filter sizes");
  element_count(weight, "weight");
  if (weight[1] < 1 || input[1] < 1 || input[1] % weight[1] != 0 || weight[0] % (input[1] / weight[1]) != 0) {
    throw InvalidArgument(named + "does not divide the input's " + std::to_string(input[1]) +
                          " channels into groups with equally many filters");
  }
  return convolution_output_sizes(input, weight, window);
}

Geometry geometry_of(const QuantizedConv& problem) {
  const Dims& weight = problem.weight.sizes;
  const i64 groups = problem.input.sizes[1] / weight[1];
  Geometry geometry{.images = problem.input.sizes[0],
                    .groups = groups,
                    .inputs = weight[1],
                    .outputs = weight[0] / groups,
                    .input = strides_in(problem.input),
                    .weight = strides_in(problem.weight),
                    .output = strides_in(problem.output),
                    .residual = problem.residual ? strides_in(*problem.residual) : Strides{},
                    .padding_stride = problem.padding_values ? step_of(*problem.padding_values, 0) : 0,
                    .affine = affine_strides(problem.affine),
                    .rounded_affine = affine_strides(problem.rounded_affine),
                    .output_affine = affine_strides(problem.output_affine)};
  const Window window = expanded(problem.window, 2);
  for (std::size_t index = 0; index < 2; ++index) {
    Axis& axis = geometry.axes[index] = axis_of(window, index, problem.input.sizes[2 + index], weight[2 + index]);
    if (axis.taps == 1) axis.dilation = 1;
    axis.outside = static_cast<Outside>(problem.padding_mode);
  }
  return geometry;
}

}  // namespace dense_conv::quantized

void validate(const QuantizedConv& problem) {
  using namespace dense_conv::quantized;
  const DType input = problem.input.dtype, output = problem.output.dtype;
  const bool is_int8 = input == DType::int8, gives_sums = is_int8 && output == DType::int32;
  check_dtype("input", input, is_int8 || is_narrow_float(input), "int8, float16, bfloat16 or float32");
  check_dtype("output", output, gives_sums || output == DType::int8 || is_narrow_float(output),
              "int8, float16, bfloat16 or float32, or int32 with an int8 input");
  if (const auto& residual = problem.residual) {
    check_dtype("residual", residual->dtype, is_narrow_float(residual->dtype), "float16, bfloat16 or float32");
  }
  validate(problem.activation);
  if (gives_sums && (problem.affine || problem.rounded_affine || problem.output_affine || problem.residual ||
                     problem.activation != Activation::identity)) {
    throw InvalidArgument("an int32 output takes no affine maps, residual or activation");
  }
  output_sizes(problem.input.sizes, problem.weight.sizes, problem.window);
  if (is_int8 && element_count(sizes_from(problem.weight.sizes, 1)) > most_int8_terms) {
    throw InvalidArgument("an int8 filter must have fewer than 2^17 weights, or its sum could overflow");
  }
  if (problem.padding_mode == PaddingMode::zeros) return;
  if (problem.padding_values) throw InvalidArgument("padding_values need padding_mode zeros");
  const Window window = expanded(problem.window, 2);
  for (std::size_t axis = 0; axis < 2; ++axis) {
    check_padding(problem.padding_mode, std::max(window.pad_before[axis], window.pad_after[axis]),
                  problem.input.sizes[axis + 2], "spatial axis " + std::to_string(axis));
  }
}

Work work_of(const QuantizedConv& problem) {
  const auto results = static_cast<double>(element_count(problem.output.sizes));
  Work work{.multiply_adds = results * static_cast<double>(element_count(sizes_from(problem.weight.sizes, 1)))};
  for (const View* view : {&problem.input, &problem.weight, &problem.output, view_in(problem.residual)}) {
    work.bytes += static_cast<double>(element_count(view->sizes)) * size_of(view->dtype);
  }
  return work;
}

std::span<const Algorithm<QuantizedConv>> algorithms_for(const QuantizedConv& /*problem*/) {
  return dense_conv::quantized::algorithms;
}

}  // namespace chanwise
