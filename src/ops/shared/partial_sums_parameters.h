#pragma once

#include "device/types.h"

namespace chanwise {

/// A weight gradient is summed in `parts` independent parts. A filter's results are its taps in row-major order and
/// then, if there is one, its bias. With several parts, the workspace holds sums[part][filter][result].
struct FilterSums {
  i64 filters = 0;
  i64 taps = 0;
  i64 results = 0;
  int parts = 1;
  bool dense = false;  // whether the weight lies in memory in that order, which spares its stores the divisions

  // Where the gradients go, in elements. A filter has three axes, of which one of lower rank leaves the first at
  // size 1.
  i64 rows = 1;
  i64 columns = 1;
  i64 first_tap = 0;
  i64 filter_stride = 0;
  i64 tap_strides[3] = {};
  i64 bias_stride = 0;
};

inline constexpr int adding_threads = 256;
inline constexpr int adding_batch = 8;  // loads in flight

/// How many threads share the parts of one result. With more, a warp would read less than a sector from each part.
constexpr int adding_teams(int parts) {
  int teams = 1;
  while (teams < 32 && teams * adding_batch < parts) teams *= 2;
  return teams;
}

}  // namespace chanwise
