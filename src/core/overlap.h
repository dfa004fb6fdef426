// Whether two strided views share memory.
#pragma once

#include "chanwise/tensor.h"

namespace chanwise {

/// Whether a byte belongs to both valid views, given the addresses of their first elements. Views that interleave, such
/// as the even and the odd channels of an image, do not overlap. The answer is exact, except that strides too entangled
/// to decide in some milliseconds count as an overlap.
bool overlap(const View& a, const void* a_data, const View& b, const void* b_data);

}  // namespace chanwise
