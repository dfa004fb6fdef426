// What a binding needs to stand in for a framework's own operator.
#pragma once

#include <optional>

#include "chanwise/plan.h"

namespace chanwise {

/// Whether a binding should run the problem rather than leave it to the framework: it is expected to beat a vendor
/// library, or must be batch-invariant. Empty on a card that can run none of our kernels. Cached; compiles nothing.
std::optional<bool> is_fast(const Problem& problem, Device device, const Options& options);

/// Whether a pass that gives all gradients is faster than a pass for each.
bool joins_gradients(const Problem& backward, Device device, const Options& options);

/// Starts compiling the plan's kernels in the background, and returns at once. What fails is left for the plan to meet.
void compile_ahead(const Problem& problem, Device device, const Options& options);

/// The gradients that a backward pass will ask for.
struct Wanted {
  bool input = false;
  bool weight = false;
  bool only_if_fast = false;  // because the framework computes the others
};

/// The same for the gradients of a forward pass, each taken to lie like its operand. They are planned in the background
/// too. Asking again costs a hash.
void compile_gradients_ahead(const Problem& forward, Device device, const Options& options, Wanted wanted);

/// The plan, unless the driver, the card or the compiler stands in the way. The first such obstacle is a warning.
/// It is remembered, so asking again costs nothing. A lack of memory may pass, and is thrown.
std::optional<Plan> plan_if_possible(const Problem& problem, Device device, const Options& options);

}  // namespace chanwise
