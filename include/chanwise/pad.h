// Padding of any axes of a tensor of any type. On each axis, output o is input o - before, and outside the input
// what the mode gives. docs/operators/windows.md has the details.
#pragma once

#include <bit>
#include <cstdint>

#include "chanwise/tensor.h"
#include "chanwise/window.h"

namespace chanwise {

/// `Plan::run` takes the input, then the output.
struct Pad {
  /// Reads the output's gradient from `output`, and writes the input's to `input`. Only for floating-point types.
  bool backward = false;
  View input;
  View output;
  /// One amount for each axis, one for all, or none for 0. A negative one crops.
  Dims before;
  Dims after;
  PaddingMode mode = PaddingMode::zeros;
  double value = 0;  ///< Takes the place of the zeros. An integer type must hold it exactly.

  bool operator==(const Pad& other) const {
    return backward == other.backward && input == other.input && output == other.output && before == other.before &&
           after == other.after && mode == other.mode &&
           std::bit_cast<std::uint64_t>(value) == std::bit_cast<std::uint64_t>(other.value);  // it may be NaN
  }
};

Dims pad_output_sizes(const Dims& input, const Dims& before, const Dims& after);

}  // namespace chanwise
