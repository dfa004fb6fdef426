// A problem in the terms of the direct kernels, and the choices that make a schedule of it.
#pragma once

#include <vector>

#include "ops/depthwise/direct/direct_parameters.h"
#include "ops/depthwise/stages.h"
#include "ops/shared/cost.h"

namespace chanwise::depthwise::direct {

/// Up to this many taps, memory bounds a kernel rather than arithmetic.
inline constexpr int few_taps = 16;

/// The most elements that one aligned access can move.
struct Grains {
  int channels = 1;
  int input_columns = 1;
  int output_columns = 1;
};

struct Task {
  Geometry geometry;
  bool writes_images = false;   // an output or an input gradient
  bool sums_weights = false;    // for a weight gradient; a backward pass does both
  bool channels_inner = false;  // whether neighbouring lanes should take neighbouring channels
  int channels = 0;             // of the output
  int element_bytes = 0;
  int sum_bytes = 0;
  int addends = 0;      // operands of the epilogue that have the output's shape
  int label_bytes = 0;  // 0 without regions
  int most_parts = 1;   // of a weight gradient
  i64 results = 0;      // of a weight gradient
  double bytes = 0;
  int weight_grain = 0;            // the most elements of dense filters that one access moves; 0 unless they are dense
  bool takes_short_bands = false;  // of under four rows
  Grains grains;
  Stages stages;

  /// Whether the windows hold dy, and the rows of the output's shape x or dx. It is set only with stages.
  bool filters_gradient = false;

  /// The convolution's channels for each of the output's. They count as summands, but are summed apart.
  [[nodiscard]] int halves() const { return stages.gate ? 2 : 1; }
};

enum class Method : std::uint8_t { march, patch, one_shot, gradient, one_shot_gradient, backward };

/// The distances between the taps of a filter in shared memory. A tile's channels count as columns.
struct Staging {
  int row;
  int column;
  int layer;
};

/// What one thread holds in registers. This decides the kernel that is compiled.
struct Tile {
  Method method = Method::march;
  int channels = 1;
  int columns = 1;
  int rows = 0;  // unless it marches
  int input_grain = 1;
  int output_grain = 1;
  int depth_taps = 1;  // these and the paces' taps are a section's, in a weight gradient
  Pace row_pace;
  Pace column_pace;
  int ahead = 1;      // steps between a load and its use
  int prefetch = 0;   // steps between a request to the L2 cache and the load, if there is one
  int registers = 0;  // an estimate

  [[nodiscard]] bool is_one_shot() const { return method == Method::one_shot || method == Method::one_shot_gradient; }

  /// A patch reads a filter's rows singly, so each starts on 16 bytes. A march wants each row in one register bank.
  [[nodiscard]] Staging staging() const {
    const int row = round_up(column_pace.taps, 4);
    const int column = round_up(row_pace.taps, 2);
    if (method == Method::patch) return {.row = row, .column = 1, .layer = row_pace.taps * row};
    return {.row = 1, .column = column, .layer = column_pace.taps * channels * column};
  }

  /// The input rows of a tile that does not march.
  [[nodiscard]] int window_rows() const { return row_pace.end_input(rows) - row_pace.first_input(); }

  /// The input columns that a thread reads from each row, and the accesses that takes.
  [[nodiscard]] int window_columns() const { return column_pace.end_input(columns) - column_pace.first_input(); }
  [[nodiscard]] int window_accesses() const {
    return ceil_div(column_pace.end_input(columns), input_grain) - column_pace.first_input() / input_grain;
  }
};

/// A tile, and the arguments that spread it over the problem.
struct Tiling {
  Tile tile;
  Division division;
  int threads = 0;
  int shared_bytes = 0;
  int column_sections = 1;
  int row_sections = 1;
  int depth_sections = 1;
  int parts = 1;  // blocks that share the pieces of one section of one set of lanes
  double estimate_us = 0;

  [[nodiscard]] i64 blocks() const {
    return i64{parts} * division.lane_sets.value * column_sections * row_sections * depth_sections;
  }
};

/// The tiles worth trying. They are few and depend on extents only through the grains, so that images of many sizes
/// share their kernels.
std::vector<Tile> tiles_for(const Task& task);

void add_tilings(const Task& task, const Tile& tile, const Gpu& gpu, std::vector<Tiling>& tilings);

/// The grid without its demands.
Grid grid_of(const Tiling& tiling);

/// What one thread does for one piece. Of the tiling, only the tile and the cut of the rows matter.
struct ThreadWork {
  double instructions = 0;
  double input_rows = 0;   // that it loads
  double output_rows = 0;  // that it stores or, for a weight gradient, loads
  double steps = 0;
};
ThreadWork thread_work_of(const Task& task, const Tiling& tiling, CostWeights weights);

double estimate_us(const Task& task, const Tiling& tiling, const ThreadWork& per_thread, const Gpu& gpu);

}  // namespace chanwise::depthwise::direct
