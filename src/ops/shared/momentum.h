// A run may give its norms a momentum, so that one that changes with each batch needs no new plan.
#pragma once

#include "runtime/launch.h"

namespace chanwise {

/// The bits of a double take the place of an address here. No operator has so many operands, so steps inherit it.
inline constexpr Slot momentum_slot = std::tuple_size_v<Operands> - 2;

}  // namespace chanwise
