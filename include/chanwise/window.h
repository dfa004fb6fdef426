// What the operators that slide a window over an input share.
#pragma once

#include <cstdint>

#include "chanwise/tensor.h"

namespace chanwise {

/// What a read outside the input gives, shown for two places on each side of the input a b c d.
enum class PaddingMode : std::uint8_t {
  zeros,      ///< 0 0 a b c d 0 0
  reflect,    ///< c b a b c d c b. The padding must be smaller than the input.
  replicate,  ///< a a a b c d d d
  circular,   ///< c d a b c d a b. The padding must be no larger than the input.
};

/// The options of a sliding window. Each holds one value per spatial axis, one value for all axes, or none for the
/// default: stride and dilation 1, and no padding.
struct Window {
  Dims stride;
  Dims dilation;
  Dims pad_before;
  Dims pad_after;

  bool operator==(const Window&) const = default;
};

}  // namespace chanwise
