#include "ops/shared/steps.h"

#include <algorithm>
#include <memory>
#include <ranges>
#include <utility>

#include "device/arithmetic.h"

namespace chanwise {

void rewire(Schedule& schedule, std::span<const Slot> slots) {
  for (Launch& launch : schedule.launches) {
    for (Slot& slot : launch.pointers) {
      if (slot >= 0 && slot < std::ssize(slots)) slot = slots[slot];
    }
  }
  if (!schedule.on_host) return;
  schedule.on_host = [run = std::move(schedule.on_host),
                      slots = std::vector(slots.begin(), slots.end())](const Operands& given) {
    Operands operands = given;
    std::ranges::transform(slots, operands.begin(), [&](Slot slot) { return given[slot]; });
    run(operands);
  };
}

std::optional<Schedule> in_turn(std::span<const std::optional<Schedule>> steps) {
  std::optional<Schedule> all;
  for (const std::optional<Schedule>& step : steps | std::views::reverse) {
    if (!step) return std::nullopt;
    if (all) {
      run_before(*step, *all);
    } else {
      all = step;
    }
  }
  return all;
}

void add_scratch(Schedule& schedule, Slot slot, std::size_t bytes) {
  if (bytes == 0) return;
  if (schedule.on_host) {
    schedule.on_host = [run = std::move(schedule.on_host), slot, bytes](Operands operands) {
      static_assert(__STDCPP_DEFAULT_NEW_ALIGNMENT__ >= max_alignment);
      const auto memory = std::make_unique_for_overwrite<std::byte[]>(bytes);
      operands[slot] = memory.get();
      run(operands);
    };
    return;
  }
  const auto offset = static_cast<std::size_t>(round_up(static_cast<i64>(schedule.workspace_bytes), workspace_grain));
  for (Launch& launch : schedule.launches) std::ranges::replace(launch.pointers, slot, workspace_slot_at(offset));
  schedule.workspace_bytes = offset + bytes;
}

}  // namespace chanwise
