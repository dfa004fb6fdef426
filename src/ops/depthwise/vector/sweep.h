// Works out, for one axis, which taps meet which elements of the signal, so that the kernel tests no bounds.
#pragma once

#include <vector>

#include "device/axis.h"
#include "ops/depthwise/vector/kernels.h"

namespace chanwise::depthwise::vector {

/// The shortest steps of the result, the tap and the signal that all move a window by the same distance. Taken in such
/// steps, any stride, dilation and spread are a few interleaved correlations that have none.
struct Phases {
  i64 results;
  i64 taps;
  i64 signal;

  static Phases of(const Axis& axis);
};

/// A Sweep with the lists that it points to. The signal is the axis's input, and nothing outside it is met.
class SweepPlan {
 public:
  static SweepPlan meetings(const Axis& axis);
  static SweepPlan spans(const Axis& axis);
  static SweepPlan blocks(const Axis& axis, int largest_block);

  [[nodiscard]] Sweep get() const {
    Sweep sweep = steps_;
    sweep.meetings = meetings_.data();
    sweep.spans = spans_.data();
    sweep.blocks = blocks_.data();
    sweep.runs = runs_.data();
    return sweep;
  }

 private:
  void add_blocks(const Axis& axis, i64 first_result, int largest_block);
  void merge_last_block();

  Sweep steps_;
  std::vector<Meeting> meetings_;
  std::vector<Span> spans_;
  std::vector<Block> blocks_;
  std::vector<Run> runs_;
};

}  // namespace chanwise::depthwise::vector
