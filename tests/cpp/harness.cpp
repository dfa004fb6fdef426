#include "harness.h"

#include <cmath>
#include <limits>
#include <random>
#include <ranges>
#include <vector>

#include "core/element.h"
#include "device/arithmetic.h"
#include "emulator/emulator.h"
#include "ops/dense_conv/problem.h"
#include "ops/depthwise/epilogue.h"
#include "ops/depthwise/quantization.h"
#include "plan/problem.h"
#include "runtime/cards.h"
#include "runtime/gpu/runtime.h"
#include "runtime/gpu/tools.h"

namespace chanwise::testing {
namespace {

// A view's memory, aligned exactly as the view says and no better. All bits set are a NaN in every type.
class Tensor {
 public:
  explicit Tensor(const View& view) : view_(view), offsets_(element_count(view.sizes)) {
    for (std::size_t index = 0; index < offsets_.size(); ++index) {
      auto rest = static_cast<std::int64_t>(index);
      for (std::size_t axis = view.sizes.size(); axis-- > 0; rest /= view.sizes[axis]) {
        offsets_[index] += rest % view.sizes[axis] * view.strides[axis];
      }
    }
    const Extent extent = offsets_.empty() ? Extent{.highest = -1} : extent_of(view);
    const std::int64_t size = size_of(view.dtype);
    origin_ = round_up(margin - extent.lowest * size, max_alignment) + view.alignment % max_alignment;
    begin_ = origin_ + extent.lowest * size;
    end_ = origin_ + (extent.highest + 1) * size;
    bytes.assign(end_ + margin, std::byte{0xff});
  }

  void write(const Values& values) {
    for (std::size_t i = 0; i < offsets_.size(); ++i)
      write_element(view_.dtype, first_in(bytes.data()), offsets_[i], values[i]);
  }
  Values read() {
    Values values;
    for (const std::int64_t offset : offsets_)
      values.push_back(read_element(view_.dtype, first_in(bytes.data()), offset));
    return values;
  }
  // Whether all bytes but the elements' are as they began.
  [[nodiscard]] bool surroundings_intact() const {
    std::vector<std::byte> copy = bytes;
    const int size = size_of(view_.dtype);
    for (const std::int64_t offset : offsets_)
      std::fill_n(copy.begin() + origin_ + offset * size, size, std::byte{0xff});
    return std::ranges::count(copy, std::byte{0xff}) == std::ssize(copy);
  }

  [[nodiscard]] void* first_in(void* memory) const { return static_cast<std::byte*>(memory) + origin_; }
  emulator::Buffer buffer(bool writable) { return {&bytes[begin_], static_cast<std::size_t>(end_ - begin_), writable}; }

  std::vector<std::byte> bytes;

 private:
  static constexpr std::int64_t margin = 64;

  View view_;
  std::vector<std::int64_t> offsets_;
  std::int64_t origin_ = 0;
  std::int64_t begin_ = 0;
  std::int64_t end_ = 0;
};

Values as_held(const View& view, const Values& values) {
  Tensor tensor(view);
  tensor.write(values);
  return tensor.read();
}

// Sums of integers wrap around.
double rounded(DType dtype, double value) {
  if (!is_floating(dtype) && std::isfinite(value)) {
    const auto whole = static_cast<std::int64_t>(value);
    return read_element(dtype, &whole, 0);
  }
  double storage = 0;
  write_element(dtype, &storage, 0, value);
  return read_element(dtype, &storage, 0);
}

std::vector<Values> reference(Depthwise problem, std::vector<Values> values) {
  for (View* view : {&problem.input, &problem.weight, &problem.output})
    *view = View::dense(DType::float64, view->sizes);
  if (problem.bias) problem.bias = View::dense(DType::float64, problem.bias->sizes);
  if (problem.residual) problem.residual = problem.output;
  Operands operands{};
  for (std::size_t slot = 0; slot < values.size(); ++slot) operands[slot] = values[slot].data();
  std::vector<std::vector<std::int32_t>> labels;
  for (std::size_t slot = depthwise::input_labels_slot; slot < values.size(); ++slot) {
    operands[slot] = labels.emplace_back(values[slot].begin(), values[slot].end()).data();
  }
  if (auto& regions = problem.regions)
    regions = {View::dense(DType::int32, regions->input.sizes), View::dense(DType::int32, regions->output.sizes)};
  Plan(problem, Device::cpu(), {.algorithm = "reference"}).run(operands);
  return values;
}

// The sums of the magnitudes of each result's terms.
std::vector<Values> magnitudes_of(Depthwise problem, std::vector<Values> values) {
  for (Values& operand : values | std::views::take(depthwise::input_labels_slot)) {
    for (double& value : operand) value = std::abs(value);
  }
  const Epilogue& given = problem.epilogue;
  problem.epilogue = {.alpha = std::abs(given.alpha), .beta = std::abs(given.beta), .gamma = std::abs(given.gamma)};
  return reference(problem, std::move(values));
}

// For the operators whose operands all have one type.
std::vector<Values> plain_reference(Problem problem, std::vector<Values> values) {
  if (auto* pad = std::get_if<Pad>(&problem)) pad->value = rounded(pad->input.dtype, pad->value);
  Operands operands{};
  for (std::size_t slot = 0; const Operand& role : operands_in(problem)) {
    if (role.view != &absent_view()) const_cast<View&>(*role.view) = View::dense(DType::float64, role.view->sizes);
    operands[slot] = values[slot].data();
    ++slot;
  }
  Plan(problem, Device::cpu(), {.algorithm = "reference"}).run(operands);
  return values;
}

std::vector<Values> plain_magnitudes(Problem problem, std::vector<Values> values) {
  if (auto* fused = std::get_if<FusedWgrad>(&problem)) fused->beta = std::copysign(fused->beta, fused->alpha);
  for (Values& operand : values) {
    for (double& value : operand) value = std::abs(value);
  }
  const auto* correlation = std::get_if<Correlation>(&problem);
  if (correlation != nullptr && correlation->comparison.measure == Measure::difference) {
    for (double& value : values[1]) value = -value;  // so that no difference is small, and all have one sign
  }
  values = plain_reference(problem, std::move(values));
  for (Values& operand : values) {
    for (double& value : operand) value = std::abs(value);
  }
  return values;
}

// The same sums, with the input transformed already: the float64 reference would not round it to its own type.
std::vector<Values> transformed(const Problem& problem, std::vector<Values> values) {
  using namespace dense_conv;
  if (const auto* fused = std::get_if<FusedWgrad>(&problem)) {
    const Dims& sizes = fused->input.sizes;
    for (std::size_t i = 0; double& value : values[input_slot]) {
      const std::size_t channel = i++ / (sizes[2] * sizes[3]) % sizes[1];
      value =
          rounded(fused->input.dtype, std::max(value * values[scale_slot][channel] + values[bias_slot][channel], 0.0));
    }
    std::ranges::fill(values[scale_slot], 1);
    std::ranges::fill(values[bias_slot], 0);
  }
  return values;
}

// In a dense weight gradient, a non-finite gradient times zero padding may be NaN. These are the output channels with
// such a gradient, where there is padding.
std::vector<bool> mixed_results_that_may_be_nan(const dense_conv::DenseConv& problem, const Values& gradient,
                                                bool is_fused) {
  const Dims& sizes = problem.output.sizes;
  const std::int64_t channels = sizes[1] * sizes[2];
  std::vector<bool> spoilt(channels);
  for (std::size_t i = 0; i < gradient.size(); ++i) {
    if (!std::isfinite(gradient[i])) spoilt[i / (sizes[3] * sizes[4]) % channels] = true;
  }
  const bool padded = problem.window.pad_before != Dims{0, 0} || problem.window.pad_after != Dims{0, 0};
  std::vector<bool> allowed(element_count(problem.weight.sizes));
  for (std::size_t i = 0; padded && i < allowed.size(); ++i) {
    allowed[i] =
        spoilt[is_fused ? i * channels / allowed.size() : i * sizes[1] / allowed.size() * sizes[2] + i % sizes[2]];
  }
  return allowed;
}

std::size_t slot_of_taps(const Depthwise& problem) {
  return problem.pass == Pass::backward ? depthwise::weight_gradient_slot : depthwise::weight_slot;
}

// The taps at which a non-finite gradient meets zero padding. The library lets that product be nothing or NaN.
std::vector<bool> taps_that_may_be_nan(const Depthwise& problem, std::vector<Values> values) {
  using namespace depthwise;
  std::vector<bool> allowed(values[weight_slot].size());
  if (problem.pass < Pass::grad_weight || problem.padding_mode != PaddingMode::zeros) return allowed;
  // Counts the non-finite values of each channel, and those of them that meet the image at each tap.
  const Dims& sizes = (problem.transposed ? problem.input : problem.output).sizes;
  Values& marks = values[problem.transposed ? input_slot : output_slot];
  std::vector<double> counts(sizes[1]);
  for (std::size_t i = 0; i < marks.size(); ++i) {
    marks[i] = std::isfinite(marks[i]) ? 0 : 1;
    counts[i / (marks.size() / sizes[0] / sizes[1]) % sizes[1]] += marks[i];
  }
  std::ranges::fill(values[problem.transposed ? output_slot : input_slot], 1);
  const Values inside = reference(problem, std::move(values))[slot_of_taps(problem)];
  for (std::size_t i = 0; i < inside.size(); ++i) allowed[i] = inside[i] < counts[i * counts.size() / inside.size()];
  return allowed;
}

// Whether the epilogue keeps small integers exact.
bool is_exact(const Epilogue& epilogue) {
  const auto is_short = [](double scale) { return 16 * scale == std::round(16 * scale); };
  return epilogue.activation <= Activation::relu && is_short(epilogue.alpha) && is_short(epilogue.beta) &&
         is_short(epilogue.gamma);
}

void run_emulated(const Schedule& schedule, const std::vector<Operand>& roles, std::vector<Tensor>& tensors,
                  Executor executor) {
  const auto target = executor == Executor::amd_wave32   ? emulator::Target::amd_wave32
                      : executor == Executor::amd_wave64 ? emulator::Target::amd_wave64
                                                         : emulator::Target::nvidia;
  std::vector<std::byte> workspace(schedule.workspace_bytes, std::byte{0xff});
  std::vector<emulator::Buffer> buffers{{workspace.data(), workspace.size(), true}};
  Operands operands{};
  for (std::size_t slot = 0; slot < tensors.size(); ++slot) {
    operands[slot] = tensors[slot].first_in(tensors[slot].bytes.data());
    buffers.push_back(tensors[slot].buffer(roles[slot].written));
  }
  for (const Launch& launch : schedule.launches) {
    if (launch.blocks > 0) emulator::run(launch, operands, workspace.data(), buffers, target);
  }
}

void run_on_cpu(const Schedule& schedule, std::vector<Tensor>& tensors) {
  Operands operands{};
  for (std::size_t slot = 0; slot < tensors.size(); ++slot) {
    operands[slot] = tensors[slot].first_in(tensors[slot].bytes.data());
  }
  schedule.on_host(operands);
}

void run_on_gpu(const Schedule& schedule, std::vector<Tensor>& tensors) {
  const gpu::Memory workspace(Device::cuda(), schedule.workspace_bytes);
  std::vector<gpu::Memory> memories;
  Operands operands{};
  for (std::size_t slot = 0; slot < tensors.size(); ++slot) {
    memories.emplace_back(Device::cuda(), tensors[slot].bytes.size()).upload(tensors[slot].bytes.data());
    operands[slot] = tensors[slot].first_in(memories[slot].data());
  }
  gpu::Program(Device::cuda(), schedule.launches).run(operands, workspace.data(), nullptr);
  for (std::size_t slot = 0; slot < tensors.size(); ++slot) memories[slot].download(tensors[slot].bytes.data());
}

std::vector<Tensor> after_running(const std::vector<Operand>& roles, const Schedule& schedule, Executor executor,
                                  const std::vector<Values>& given) {
  std::vector<Tensor> tensors;
  for (std::size_t slot = 0; slot < roles.size(); ++slot) tensors.emplace_back(*roles[slot].view).write(given[slot]);
  if (executor == Executor::gpu) {
    run_on_gpu(schedule, tensors);
  } else if (executor == Executor::cpu) {
    run_on_cpu(schedule, tensors);
  } else {
    run_emulated(schedule, roles, tensors, executor);
  }
  return tensors;
}

// Rounding is monotonic, so a sum within `slack` of the true one rounds to a value between these two.
bool is_acceptable(DType dtype, double got, double want, double slack) {
  if (!std::isfinite(want)) return got == want || (std::isnan(got) && std::isnan(want));
  return got >= rounded(dtype, want - slack) && got <= rounded(dtype, want + slack);
}

// Small integers make exact ties, random ones fill the types, and the third kind of data is the extremes.
Values quantized_values(const Operand& role, Data data, std::mt19937& random) {
  Values values = make_values(*role.view, Data::integers, false, random);
  const DType dtype = role.view->dtype;
  for (double& value : values) {
    if (dtype == DType::float32) {
      value = data == Data::integers ? std::exp2(value) : std::uniform_real_distribution(0.2F, 2.0F)(random);
    } else if (data != Data::integers) {
      const double limit = dtype == DType::int8 ? 128 : data == Data::random ? 0x1p14 : 0x1p31;
      value = data == Data::random ? std::floor(std::uniform_real_distribution(-limit, limit)(random))
              : value == 0         ? limit - 1
                                   : -limit;
    }
  }
  return as_held(*role.view, values);
}

// The sums are those of the float64 form, and so the int8 form of the reference is tested too.
::testing::AssertionResult matches_quantized(const Depthwise& problem, const Schedule& schedule, Data data,
                                             Executor executor) {
  using namespace depthwise;
  std::mt19937 random(hash_of(problem));
  std::vector<Values> given;
  for (const Operand& role : operands_of(problem)) given.push_back(quantized_values(role, data, random));
  Depthwise plain = problem;
  plain.quantization = {};
  plain.epilogue = {};
  plain.residual.reset();
  std::vector<Values> wanted = given;
  Values& results = wanted[output_slot];
  results = reference(plain, {given.begin(), given.begin() + std::ssize(operands_of(plain))})[output_slot];
  const Quantization& scales = problem.quantization;
  const Dims& sizes = problem.output.sizes;
  for (std::size_t i = 0; i < results.size(); ++i) {
    double& v = results[i];
    if (problem.output.dtype == DType::int32) {
      v = std::clamp(v, -0x1p31, 0x1p31 - 1);
      continue;
    }
    v *= scales.input_scale * scales.weight_scale;
    if (scales.weight_scales) v *= given[weight_scales_slot][i / (results.size() / sizes[0] / sizes[1]) % sizes[1]];
    if (problem.residual) v += scales.residual_scale * given[residual_slot][i];
    v = chanwise::activate(problem.epilogue.activation, v);
    v = std::clamp(v / scales.output_scale, -128.0, 127.0);
    const double middle = std::floor(v) + 0.5;
    const bool is_exact_tie =
        v == middle && data == Data::integers && problem.epilogue.activation != Activation::hswish;
    v = std::abs(v - middle) < 1e-3 && !is_exact_tie ? middle : std::nearbyint(v);
  }
  constexpr double half_a_step = 0x1p18;  // as a magnitude
  return turns_into(problem, schedule, executor, given, wanted, [&](std::size_t /*slot*/, std::size_t i) {
    return Leeway{.magnitude = results[i] == std::floor(results[i]) ? 0 : half_a_step};
  });
}

::testing::AssertionResult matches_depthwise(const Depthwise& problem, const Schedule& schedule, Data data,
                                             Executor executor, Precision precision) {
  if (depthwise::is_quantized(problem)) return matches_quantized(problem, schedule, data, executor);
  std::mt19937 random(hash_of(problem));
  std::vector<Values> given;
  for (const Operand& role : operands_of(problem)) {
    const bool activation = role.view == &problem.input || role.view == &problem.output;
    Tensor tensor(*role.view);
    if (!role.written) tensor.write(make_values(*role.view, data, activation, random));
    given.push_back(tensor.read());
  }
  const std::vector<Values> wanted = reference(problem, given);
  const bool exact = data != Data::random && is_exact(problem.epilogue);
  const std::vector<Values> magnitudes = exact ? given : magnitudes_of(problem, given);
  const std::vector<bool> may_be_nan =
      data == Data::non_finite ? taps_that_may_be_nan(problem, given) : std::vector<bool>{};
  const auto leeway = [&](std::size_t slot, std::size_t i) {
    // An activation has rounding errors of its own, in proportion to its result.
    const double own = problem.epilogue.activation > Activation::relu ? std::abs(wanted[slot][i]) : 0;
    return Leeway{.magnitude = exact ? 0 : magnitudes[slot][i] + own,
                  .may_be_nan = slot == slot_of_taps(problem) && !may_be_nan.empty() && may_be_nan[i]};
  };
  return turns_into(problem, schedule, executor, given, wanted, leeway, precision);
}

}  // namespace

bool is_present(Executor executor) { return executor != Executor::gpu || gpu::device_count(Device::Kind::cuda) > 0; }

const Gpu* card_of(Executor executor) {
  switch (executor) {
    case Executor::cpu:
      return nullptr;
    case Executor::gpu:
      return &gpu::describe(Device::cuda());
    case Executor::amd_wave32:
      return &*std::ranges::find(known_cards(), "rx7900", &Gpu::name);
    case Executor::amd_wave64:
      return &*std::ranges::find(known_cards(), "mi300x", &Gpu::name);
    default:
      return &h100;
  }
}

Depthwise parse_depthwise(const std::string& line) { return std::get<Depthwise>(parse_problem("depthwise " + line)); }

Values make_values(const View& view, Data data, bool activation, std::mt19937& random) {
  const std::size_t count = element_count(view.sizes);
  Values values(count);
  for (double& value : values) {
    value = data == Data::random && is_floating(view.dtype) ? std::normal_distribution()(random)
                                                            : static_cast<double>(random() % 7) - 3;
    value = rounded(view.dtype, value);
  }
  if (data == Data::non_finite && activation && count > 0 && is_floating(view.dtype)) {
    constexpr double infinity = std::numeric_limits<double>::infinity();
    values[random() % count] = std::numeric_limits<double>::quiet_NaN();
    values[random() % count] = infinity;
    values.back() = -infinity;
  }
  return as_held(view, values);
}

std::vector<Values> results_of(const Problem& problem, const Schedule& schedule, Executor executor,
                               const std::vector<Values>& given) {
  std::vector<Values> results;
  for (Tensor& tensor : after_running(operands_in(problem), schedule, executor, given))
    results.push_back(tensor.read());
  return results;
}

::testing::AssertionResult turns_into(const Problem& problem, const Schedule& schedule, Executor executor,
                                      const std::vector<Values>& given, const std::vector<Values>& wanted,
                                      const std::function<Leeway(std::size_t, std::size_t)>& leeway,
                                      Precision precision) {
  const auto roles = operands_in(problem);
  std::vector<Tensor> tensors = after_running(roles, schedule, executor, given);

  for (std::size_t slot = 0; slot < roles.size(); ++slot) {
    const auto failure = [&] {
      return ::testing::AssertionFailure() << to_string(problem) << " [" << schedule.label << "]: " << roles[slot].name;
    };
    if (!tensors[slot].surroundings_intact()) return failure() << " has a stray write around its elements";
    // 32 roundings of the sum's type: the accuracy that the documentation states.
    const DType dtype = roles[slot].view->dtype;
    const double share = precision == Precision::split ? 0x1p-15 : std::ldexp(32, dtype == DType::float64 ? -53 : -24);
    const Values got = tensors[slot].read();
    for (std::size_t i = 0; i < got.size(); ++i) {
      const auto [magnitude, may_be_nan] = roles[slot].written ? leeway(slot, i) : Leeway{};
      if (may_be_nan && std::isnan(got[i])) continue;
      if (!is_acceptable(dtype, got[i], wanted[slot][i], std::isfinite(magnitude) ? share * magnitude : 0)) {
        return failure() << " element " << i << " is " << got[i] << ", not " << wanted[slot][i];
      }
    }
  }
  return ::testing::AssertionSuccess();
}

::testing::AssertionResult matches_reference(const Problem& problem, const Schedule& schedule, Data data,
                                             Executor executor, Precision precision) {
  if (const auto* convolution = std::get_if<Depthwise>(&problem))
    return matches_depthwise(*convolution, schedule, data, executor, precision);
  if (std::holds_alternative<Causal>(problem) || std::holds_alternative<CausalUpdate>(problem))
    return matches_causal(problem, schedule, data, executor);
  std::mt19937 random(std::hash<std::string>{}(to_string(problem)));
  std::vector<Values> given;
  const auto* fused = std::get_if<FusedWgrad>(&problem);
  for (const Operand& role : operands_in(problem)) {
    Tensor tensor(*role.view);
    // Whole scales and biases leave one rounding in the transform, whichever way it is made.
    const bool is_factor = role.name == "scale" || role.name == "bias";
    if (!role.written || (fused != nullptr && fused->beta != 0 && !fused->previous)) {
      tensor.write(make_values(*role.view, is_factor ? Data::integers : data, role.name != "weight", random));
    }
    given.push_back(tensor.read());
  }
  const std::vector<Values> values = transformed(problem, given);
  std::vector<Values> wanted = plain_reference(problem, values);
  for (std::size_t slot = 0; const Operand& role : operands_in(problem)) {
    if (!role.written) wanted[slot] = given[slot];
    ++slot;
  }
  std::vector<bool> may_be_nan;
  const auto* shared = std::get_if<LocalShare>(&problem);
  if (fused != nullptr || (shared != nullptr && shared->pass == Pass::grad_weight)) {
    may_be_nan = mixed_results_that_may_be_nan(
        fused != nullptr ? dense_conv::dense_conv_of(*fused) : dense_conv::dense_conv_of(*shared),
        given[dense_conv::output_slot], fused != nullptr);
  }
  const auto* correlation = std::get_if<Correlation>(&problem);
  const bool exact = !is_floating(operands_in(problem).front().view->dtype) ||
                     (data != Data::random && (correlation == nullptr || !correlation->comparison.mean));
  const std::vector<Values> magnitudes = exact ? given : plain_magnitudes(problem, values);
  const auto leeway = [&](std::size_t slot, std::size_t i) {
    return Leeway{.magnitude = exact ? 0 : magnitudes[slot][i], .may_be_nan = !may_be_nan.empty() && may_be_nan[i]};
  };
  return turns_into(problem, schedule, executor, given, wanted, leeway, precision);
}

}  // namespace chanwise::testing
