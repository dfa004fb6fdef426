// The width of a kernel's indices. WIDE_INDICES is set where a coordinate or a count needs more than 31 bits.
#pragma once

#include "device/types.h"

namespace chanwise {

using Index = Choose<WIDE_INDICES, i64, int>;

}  // namespace chanwise
