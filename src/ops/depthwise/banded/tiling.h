// What the planners of the banded kernels share. Each lists the ways to tile a problem, and a cost model ranks them.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "ops/algorithm.h"
#include "ops/depthwise/banded/tiling_parameters.h"
#include "ops/depthwise/problem.h"
#include "ops/tile_layout.h"

namespace chanwise::depthwise {

inline constexpr int most_warps = 16;

/// A problem with the band along one of its two axes, which from here on are the columns.
struct Oriented {
  const Depthwise& problem;
  const Request& request;
  Geometry geometry;
  std::vector<Slot> pointers;  // of the forward pass or the input gradient
  bool transposed;
  Pace rows;
  Pace columns;
  TiledTensor input;
  TiledTensor output;

  [[nodiscard]] const Axis& height() const { return geometry.axes[1]; }
  [[nodiscard]] const Axis& width() const { return geometry.axes[2]; }
  [[nodiscard]] bool has_channels_innermost() const {
    return input.innermost() == channel_axis || output.innermost() == channel_axis;
  }
  [[nodiscard]] double bytes() const;

  /// The size of the largest tile of the input, for output tiles of this size.
  [[nodiscard]] TileSizes input_tile(const TileSizes& output_tile) const;
  /// The channel counts worth trying for a tile.
  [[nodiscard]] std::vector<int> channel_counts() const;
  /// The values of `Tiling::image_bits` worth trying.
  [[nodiscard]] std::vector<int> image_bit_counts() const;
  /// The tile size and counts of a Tiling.
  [[nodiscard]] Tiling tiling_of(const TileSizes& size) const;
  /// The constants that both kernels take.
  [[nodiscard]] std::vector<Constant> constants(const TileCopy& input_copy, const TileCopy& output_copy,
                                                int resident_threads) const;
  [[nodiscard]] std::string label(const Tiling& tiling, int warps) const;
};

/// The sizes up to `most`, about doubling, that cut `total` into parts as equal as can be.
std::vector<int> even_cuts(int total, int most);

inline double block_count(const Tiling& tiling) {
  return static_cast<double>(tiling.count[channel_axis].value) * ceil_div(tiling.tiles, tiling.run);
}

/// The mean of `value(i)` for i below `count`, where only the first and last few differ from the middle one.
double edge_mean(int count, const std::function<double(int)>& value);

/// Keeps the schedules of lowest estimate, and builds only those.
class Shortlist {
 public:
  explicit Shortlist(const Request& request) : request_(request) {}

  template <class Build>
  void offer(const Grid& grid, double extra_us, Build build) {
    if (grid.shared_bytes > request_.gpu->shared_bytes_per_block) return;
    const double estimate = estimate_us(grid, *request_.gpu) + extra_us;
    if (best_.size() == request_.schedules && estimate >= best_.front().estimate_us) return;
    Schedule schedule = build();
    schedule.estimate_us = estimate;
#ifdef CHANWISE_FIT
    for (double v : {grid.blocks, 1.0 * grid.threads, 1.0 * grid.shared_bytes, 1.0 * grid.resident_threads, grid.bytes,
                     grid.busy_warps, 1.0 * grid.overlapped, extra_us})
      schedule.label += "\t" + std::to_string(v);
    for (auto& d : {grid.copying, grid.computing})
      for (double v : {d.matrix_products, d.shared_passes, d.instructions, d.sectors, d.round_trips})
        schedule.label += "\t" + std::to_string(v);
#endif
    add(std::move(schedule));
  }

  /// Lowest estimate first.
  std::vector<Schedule> take();

 private:
  void add(Schedule schedule);

  const Request& request_;
  std::vector<Schedule> best_;  // a heap, the worst on top
};

void offer_filter_schedules(const Oriented& problem, Shortlist& shortlist);
void offer_gradient_schedules(const Oriented& problem, Shortlist& shortlist);

}  // namespace chanwise::depthwise
