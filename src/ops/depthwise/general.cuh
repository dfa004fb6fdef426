// What the two general kernels share. WIDE_INDICES is set where a coordinate or a count needs more than 31 bits.
#pragma once

#include "ops/depthwise/general_parameters.h"

namespace chanwise::depthwise {

template <bool Wide>
struct IndexType {
  using Type = int;
};
template <>
struct IndexType<true> {
  using Type = i64;
};
using Index = IndexType<WIDE_INDICES>::Type;

}  // namespace chanwise::depthwise
