// What the planners of the banded kernels share. Each lists the ways to tile a problem, and a cost model ranks them.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "ops/algorithm.h"
#include "ops/depthwise/banded/tile_layout.h"
#include "ops/depthwise/banded/tiling_parameters.h"
#include "ops/depthwise/problem.h"
#include "ops/depthwise/stages.h"

namespace chanwise::depthwise {

inline constexpr int most_warps = 16;

/// Tensor cores truncate as they add, which loses about 2^-25 of a sum for each product. A float's sum may therefore
/// take this many of its leading terms, and keep the accuracy of the split.
inline constexpr int longest_float_sum = 400;

enum class Orientation : std::uint8_t { upright, transposed, folded };

/// A problem as the kernels see it. Its three axes are slices, rows and columns, and the band lies along the columns.
/// Unless it has `volumes`, the batch takes the place of an axis that the problem lacks.
struct Oriented {
  const Depthwise& problem;
  const Request& request;
  Geometry geometry;
  Geometry unfolded;
  std::vector<Slot> pointers;  // of the forward pass or the input gradient
  Orientation orientation;
  bool volumes;
  double bytes;  // that must cross device memory
  Pace slices;
  Pace rows;
  Band band;
  TiledTensor input;
  TiledTensor output;
  int margin = 0;  // columns of padding that `geometry` and `input` count as the input's own
  Stages stages;

  /// The products of parts that make up one of elements.
  [[nodiscard]] int terms() const { return input.parts == 1 ? 1 : 3; }
  [[nodiscard]] const Axis& height() const { return geometry.axes[1]; }
  [[nodiscard]] const Axis& width() const { return geometry.axes[2]; }
  [[nodiscard]] int slice_taps() const { return static_cast<int>(geometry.axes[0].taps); }
  [[nodiscard]] int summands() const { return static_cast<int>(geometry.summands); }

  [[nodiscard]] bool has_channels_innermost() const {
    return input.innermost() == channel_axis || output.innermost() == channel_axis;
  }

  /// An operand with these sizes along the three axes.
  [[nodiscard]] TiledTensor tensor(i64 Axis::* size, const Strides& strides, const View& view) const;
  /// The channel counts worth trying for a tile.
  [[nodiscard]] std::vector<int> channel_counts() const;
  /// The most slices that one matrix can fill, as a `Tiling::slice_bits`.
  [[nodiscard]] int most_slice_bits() const;
  /// The constants that both kernels take.
  [[nodiscard]] std::vector<Constant> constants(const TileCopy& input_copy, const TileCopy& output_copy,
                                                int resident_threads) const;
  [[nodiscard]] std::string label(const Tiling& tiling, int warps) const;
};

/// A tile of the output and the largest that it reads of the input, as they lie in shared memory.
struct TilePair {
  TilePair(const Oriented& problem, const TileSizes& size, int slice_bits, int strip_rows, int row_groups);

  void set_channels(int channels);

  Tiling tiling;
  TiledTensor source;  // the input, with the grain that its tiles' starts leave it
  TileSizes input;
  TileSizes output;
  Pitches input_pitches;
  Pitches output_pitches;
};

/// The most inputs that a tile of so many outputs reads, in multiples of `unit`. It is an upper bound that is exact for
/// one or two tiles, where the image's edges cut every halo.
int largest_read(const Axis& axis, Pace pace, int tile, int unit);

/// The sizes up to `most`, about doubling, that cut `total` into parts as equal as can be.
std::vector<int> even_cuts(int total, int most);

/// The mean of `value(i)` for i below `count`, where only the first and last few differ from the middle one.
double edge_mean(int count, const std::function<double(int)>& value);

/// Of some limits, the largest, and a little more where others come close.
template <class... Limits>
double slowest(Limits... limits) {
  return std::sqrt(std::sqrt(((limits * limits * limits * limits) + ...)));
}

/// Keeps the schedules of lowest estimate, and builds only those.
class Shortlist {
 public:
  explicit Shortlist(const Request& request) : request_(request) {}

  template <class Build>
  void offer(double estimate, Build build) {
    ++offers_;
    if (best_.size() == request_.schedules && estimate >= best_.front().estimate_us) return;
    Schedule schedule = build();
    schedule.estimate_us = estimate;
    add(std::move(schedule));
  }

  [[nodiscard]] bool empty() const { return best_.empty(); }
  [[nodiscard]] std::size_t offers() const { return offers_; }

  /// Lowest estimate first.
  std::vector<Schedule> take();

 private:
  void add(Schedule schedule);

  const Request& request_;
  std::size_t offers_ = 0;
  std::vector<Schedule> best_;  // a heap, the worst on top
};

void offer_filter_schedules(const Oriented& problem, Shortlist& shortlist);
void offer_gradient_schedules(const Oriented& problem, Shortlist& shortlist);

// These two are of the forward pass and the input gradient on sm_90.
namespace planes {
void offer_schedules(const Oriented& problem, Shortlist& shortlist);
}  // namespace planes
namespace warpgroup {
void offer_schedules(const Oriented& problem, Shortlist& shortlist);
}  // namespace warpgroup

namespace pipeline {
/// Of the forward pass and the input gradient, with `problem.stages`.
void offer_schedules(const Oriented& problem, Shortlist& shortlist);
int parts_summed_by(const Schedule& filter);
}  // namespace pipeline

}  // namespace chanwise::depthwise
