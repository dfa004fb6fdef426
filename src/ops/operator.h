// How an operator describes itself. Its problem line and that line's parser, its hash, its slots, its passes, its
// random problems and its place in every front end follow from this. docs/contributing/architecture.md walks through
// adding one.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "core/view.h"
#include "ops/algorithm.h"

namespace chanwise {

class Draw;
class Fields;

/// An operand of the problem `Kind`.
template <class Kind>
struct Role {
  std::string_view name;
  /// Its view in a problem, or null if it is absent. With `make`, an optional one is added.
  View* (*field)(Kind& problem, bool make);
  Axes axes = {};
  /// Null if no pass writes it.
  bool (*is_written)(const Kind& problem) = nullptr;
};

/// The `field` of a member, or of a member's member.
template <auto Member, auto... Inner>
View* field(auto& owner, bool make) {
  const auto within = [&](auto& value) {
    if constexpr (sizeof...(Inner) == 0) {
      return &value;
    } else {
      return field<Inner...>(value, make);
    }
  };
  auto& member = owner.*Member;
  if constexpr (requires { member.has_value(); }) {
    return member || make ? within(made(member)) : nullptr;
  } else {
    return within(member);
  }
}

// Values of `is_written`.
template <auto... Passes>
bool in_passes(const auto& problem) {
  return ((problem.pass == Passes) || ...);
}
bool always(const auto& /*problem*/) { return true; }

/// An operand's slot is its place among the roles.
consteval Slot slot_of(const auto& roles, std::string_view name) {
  for (Slot slot = 0;; ++slot) {
    if (roles.at(slot).name == name) return slot;
  }
}

/// What the fields dtype= and layout= say of a problem's operands.
struct Format {
  DType dtype;
  Layout layout;

  [[nodiscard]] View dense(const Dims& sizes) const { return View::dense(dtype, sizes, layout); }
};

template <class Kind>
struct Description {
  std::string_view name;
  std::span<const Role<Kind>> roles;
  /// In the order of a problem line, where the other fields about each operand come after them.
  std::string_view keys;
  /// Lists the fields that no view tells. It runs for every hash, so it must be quick and check nothing.
  void (*options)(Fields& fields, Kind& problem);
  /// Lists the other fields, and then each operand with its usual view. Results take that, and what is
  /// given must have its dtype and sizes.
  void (*shapes)(Fields& fields, Kind& problem, Format format);

  // By default, these call the functions that the operator's problem.h declares.
  /// Checks all else, and runs first. The next two take a valid problem.
  void (*check)(const Kind& problem) = [](const Kind& problem) { validate(problem); };
  Work (*work)(const Kind& problem) = [](const Kind& problem) { return work_of(problem); };
  std::span<const Algorithm<Kind>> (*algorithms)(const Kind& problem) = [](const Kind& problem) {
    return algorithms_for(problem);
  };

  /// The passes that training adds to the forward one, with spaces between their names.
  std::string_view gradients;
  /// Needed only where more than the field pass= changes. It returns nothing to leave that pass out.
  std::optional<Kind> (*in_pass)(const Kind& forward, std::string_view pass) = nullptr;

  /// Each writes the fields of a random problem. All are equally likely, whichever operator they belong to.
  std::array<void (*)(Draw& draw), 8> draws = {};
};

/// An operator's description.cpp specialises this. Its entry in `Problem` registers it.
template <class Kind>
Description<Kind> description_of();

/// One for each slot. They point into the problem.
template <class Kind>
std::vector<Operand> operands_of(const Kind& problem) {
  const auto roles = description_of<Kind>().roles;
  std::vector<Operand> operands;
  operands.reserve(roles.size());
  for (const Role<Kind>& role : roles) {
    const View* const view = role.field(const_cast<Kind&>(problem), false);
    operands.push_back({.name = role.name,
                        .view = view != nullptr ? view : &absent_view(),
                        .written = view != nullptr && role.is_written != nullptr && role.is_written(problem)});
  }
  return operands;
}

}  // namespace chanwise
