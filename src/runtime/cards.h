// Cards that can be planned and compiled for without being present.
#pragma once

#include <span>

#include "runtime/gpu.h"

namespace chanwise {

/// Their names are short, in lower case, and not those that the driver reports.
std::span<const Gpu> known_cards();

}  // namespace chanwise
