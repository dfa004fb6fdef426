// Questions about any Problem, answered from its operator's description.
#pragma once

#include <type_traits>
#include <variant>
#include <vector>

#include "chanwise/plan.h"
#include "ops/operator.h"

namespace chanwise {

/// Calls `action(description, problem)` with the problem in its own type.
decltype(auto) with_description(auto& problem, auto action) {
  return std::visit(
      [&]<class Kind>(Kind& own) -> decltype(auto) { return action(description_of<std::remove_const_t<Kind>>(), own); },
      problem);
}

/// A default-constructed problem of each operator.
std::span<const Problem> blank_problems();

std::string_view operator_of(const Problem& problem);

void validate(const Problem& problem);
std::size_t hash_of(const Problem& problem);

/// In the order of `Plan::run`. They point into the problem.
std::vector<Operand> operands_in(const Problem& problem);

/// The least work that it needs, from which benchmarks derive its floor.
Work least_work(const Problem& problem);

/// The names of the passes that training adds, and one of them if the operands allow it.
std::vector<std::string_view> gradient_passes(const Problem& forward);
std::optional<Problem> gradient_of(const Problem& forward, std::string_view pass);

/// A forward pass, and those of its gradient passes that its operands allow.
std::vector<Problem> all_passes(const Problem& forward);

}  // namespace chanwise
