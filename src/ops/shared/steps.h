// Schedules that are made of the schedules of other problems.
#pragma once

#include <initializer_list>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "ops/operator.h"

namespace chanwise {

/// No operator has so many operands, so a step may be given it for one that it lacks.
inline constexpr Slot unused_slot = std::tuple_size_v<Operands> - 1;

/// Makes the schedule find its first operands in these slots of the caller's.
void rewire(Schedule& schedule, std::span<const Slot> slots);

/// Where a step finds the operand of this name.
struct Binding {
  std::string_view name;
  Slot slot;
};

/// A slot for each of an operator's roles.
template <class Kind>
std::vector<Slot> slots_of(std::initializer_list<Binding> bindings) {
  std::vector<Slot> slots;
  for (const Role<Kind>& role : description_of<Kind>().roles) {
    const auto found = std::ranges::find(bindings, role.name, &Binding::name);
    slots.push_back(found != bindings.end() ? found->slot : unused_slot);
  }
  return slots;
}

/// The best schedule of any algorithm that is at least so precise, or of the one that is `named`, labelled with that
/// algorithm's name.
template <class Kind>
std::optional<Schedule> plan_step(const Kind& problem, std::span<const Slot> slots, Request request,
                                  std::string_view named = {}, Precision precision = Precision::standard) {
  request.schedules = 1;
  std::optional<Schedule> best;
  for (const auto& [name, device, attributes, plan] : description_of<Kind>().algorithms(problem)) {
    const bool suits = (device == Device::Kind::cpu) == (request.gpu == nullptr) && (named.empty() || named == name) &&
                       attributes.precision >= precision;
    if (!suits || (request.batch_invariant && (best || !attributes.batch_invariant))) continue;
    Verdict verdict = plan(problem, request);
    auto* schedules = std::get_if<std::vector<Schedule>>(&verdict);
    if (schedules == nullptr || (best && best->estimate_us <= schedules->front().estimate_us)) continue;
    best = std::move(schedules->front());
    best->label = name;
  }
  if (best) rewire(*best, slots);
  return best;
}

/// One after another, unless one is missing. There must be at least one.
std::optional<Schedule> in_turn(std::span<const std::optional<Schedule>> steps);

/// Gives a slot that is no operand memory of its own: in the workspace, or on the CPU for the time of a run.
void add_scratch(Schedule& schedule, Slot slot, std::size_t bytes);

}  // namespace chanwise
