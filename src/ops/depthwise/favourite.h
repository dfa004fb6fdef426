// A shortcut for the problems that are planned most often.
#pragma once

#include <string_view>

#include "chanwise/depthwise.h"

namespace chanwise::depthwise {

/// The GPU algorithm that wins on this kind of valid problem, so that the others need not be planned. It may be empty.
std::string_view favourite_for(const Depthwise& problem);

}  // namespace chanwise::depthwise
