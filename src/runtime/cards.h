// Cards that can be planned and compiled for without being present.
#pragma once

#include <span>

#include "runtime/gpu.h"

namespace chanwise {

/// Their names are short, in lower case, and not those that the driver reports.
std::span<const Gpu> known_cards();

/// The one that CHANWISE_IMITATE names, or null. Newer cards then get its schedules, compiled for it as PTX.
const Gpu* imitated_card();

}  // namespace chanwise
