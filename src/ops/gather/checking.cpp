// How padding and sliding windows are checked.
#include "ops/checking.h"

#include "core/window.h"
#include "ops/gather/problem.h"

namespace chanwise {

template <>
Checking<SlidingWindow> checking_of() {
  return {};
}

template <>
Checking<Pad> checking_of() {
  return {.share = [](const Pad& problem, SharedAxes& axes) {
    const std::size_t rank = problem.input.sizes.size();
    const Dims before = signed_padding(problem.before, rank);
    const Dims after = signed_padding(problem.after, rank);
    if (before[0] != 0 || after[0] != 0) axes.batch.clear();
    if (rank < 2 || before[1] != 0 || after[1] != 0) axes.channel.clear();
  }};
}

}  // namespace chanwise
