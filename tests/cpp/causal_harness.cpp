// The harness's part for the causal problems, which have indices and states.
#include <cmath>
#include <limits>
#include <utility>

#include "harness.h"
#include "ops/causal/problem.h"
#include "plan/problem.h"

namespace chanwise::testing {
namespace {

// Indices with every irregularity that has a defined result.
Values make_indices(const Operand& role, std::int64_t steps, std::mt19937& random) {
  Values values(element_count(role.view->sizes));
  const auto draw = [&](std::int64_t least, std::int64_t most) {
    return static_cast<double>(std::uniform_int_distribution(least, most)(random));
  };
  const double unit = role.view->dtype == DType::int64 ? 0x1p32 : 1;  // so that the upper half matters
  if (role.name == "seq_idx") {
    double id = 0;
    for (double& value : values) value = id = draw(0, 3) == 0 ? draw(-1, 2) * unit : id;
  } else if (role.name == "cu_seqlens") {
    for (double& value : values) value = draw(-2, steps + 2);
    std::ranges::sort(values);
  } else if (role.name == "cache_seqlens") {
    for (double& value : values)
      value = draw(std::numeric_limits<int>::min(), std::numeric_limits<int>::max()) * std::sqrt(unit);
  } else {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = 2 * static_cast<double>(i) - 3;
    std::ranges::shuffle(values, random);
  }
  return values;
}

Activation& activation_of(Problem& problem) {
  auto* causal = std::get_if<Causal>(&problem);
  return causal != nullptr ? causal->activation : std::get<CausalUpdate>(problem).activation;
}

// The sums of the magnitudes of each result's finite terms: a sigmoid makes finite results of the others. An activation
// and its slope change no faster than about their argument, so the slope carries the forward sum's error into
// gradients.
std::vector<Values> magnitudes_of(Problem problem, std::vector<Values> values) {
  const std::vector<Operand> roles = operands_in(problem);
  for (std::size_t slot = 0; slot < roles.size(); ++slot) {
    if (!is_floating(roles[slot].view->dtype)) continue;
    for (double& value : values[slot]) value = std::isfinite(value) ? std::abs(value) : 0;
  }
  const bool activated = std::exchange(activation_of(problem), Activation::identity) != Activation::identity;
  if (const auto* backward = std::get_if<Causal>(&problem); activated && backward != nullptr && backward->gradients) {
    Causal forward = *backward;
    forward.gradients.reset();
    const Values sums = causal_reference(forward, values)[causal::output_slot];
    for (std::size_t i = 0; i < sums.size(); ++i) values[causal::output_slot][i] *= 1 + sums[i];
  }
  return causal_reference(problem, values);
}

}  // namespace

std::vector<Values> causal_operands(const Problem& problem, Data data) {
  std::mt19937 random(static_cast<int>(data));
  const std::vector<Operand> roles = operands_in(problem);
  std::vector<Values> operands;
  for (const Operand& role : roles) {
    if (!is_floating(role.view->dtype)) {
      operands.push_back(make_indices(role, roles[0].view->sizes[2], random));
    } else if (role.written && role.name != "state") {
      operands.emplace_back(element_count(role.view->sizes), std::numeric_limits<double>::quiet_NaN());
    } else {
      operands.push_back(make_values(*role.view, data, role.name != "weight" && role.name != "bias", random));
    }
  }
  return operands;
}

std::vector<Values> causal_reference(Problem problem, std::vector<Values> values) {
  std::vector<std::vector<std::int64_t>> indices(values.size());
  Operands operands{};
  const std::vector<Operand> roles = operands_in(problem);
  for (std::size_t slot = 0; slot < roles.size(); ++slot) {
    if (roles[slot].view == &absent_view()) continue;
    View& view = const_cast<View&>(*roles[slot].view);  // a part of our own copy of the problem
    const bool is_index = !is_floating(view.dtype);
    view = View::dense(is_index ? DType::int64 : DType::float64, view.sizes);
    if (is_index) indices[slot].assign(values[slot].begin(), values[slot].end());
    operands[slot] = is_index ? static_cast<void*>(indices[slot].data()) : values[slot].data();
  }
  Plan(problem, Device::cpu(), {.algorithm = "reference"}).run(operands);
  return values;
}

::testing::AssertionResult matches_causal(Problem problem, const Schedule& schedule, Data data, Executor executor) {
  const std::vector<Values> given = causal_operands(problem, data);
  const std::vector<Values> magnitudes = magnitudes_of(problem, given);
  const std::vector<Values> wanted = causal_reference(problem, given);
  const bool exact = data != Data::random && activation_of(problem) == Activation::identity;
  return turns_into(problem, schedule, executor, given, wanted, [&](std::size_t slot, std::size_t i) {
    // A sigmoid's own rounding does not shrink with its argument.
    const double own = activation_of(problem) == Activation::sigmoid ? std::abs(wanted[slot][i]) : 0;
    return Leeway{exact ? 0 : magnitudes[slot][i] + own};
  });
}

}  // namespace chanwise::testing
