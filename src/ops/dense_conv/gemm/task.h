// A problem in the terms of the kernels, and the choices that make a schedule of it.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "device/amd/twins.h"
#include "ops/dense_conv/algorithms.h"

namespace chanwise::dense_conv::gemm {

/// The kernels take operands whose channels are contiguous, aligned and a multiple of `channel_grain`. Any other is
/// copied to the workspace first or, if it is the result, from there afterwards. Where that would outgrow the
/// workspace, as three channels do when they become eight, the batch is taken in equal pieces.
struct Packing {
  DenseConv problem;  // one piece, as the kernels see it
  int pieces = 1;
  i64 input_step = 0;  // from piece to piece, in bytes
  i64 output_step = 0;
  Slot input = input_slot;
  Slot weight = weight_slot;
  Slot output = output_slot;
  bool feature_columns = false;  // whether it is the input channels that are contiguous in the weight
  Schedule before;
  Schedule after;
  std::size_t bytes = 0;  // of the workspace
};

Packing packing_of(const DenseConv& problem, int pieces, const Request& request);

struct Task {
  Packing packing;
  Geometry geometry;  // of the packed problem
  Engine engine;
  int factors = 0;
  // It is so many products of the same size.
  i64 products = 0;
  i64 rows = 0;
  i64 columns = 0;
  int depth = 0;         // as in `Division`
  std::size_t room = 0;  // in the workspace, for partial sums
  double bytes = 0;

  [[nodiscard]] const DenseConv& problem() const { return packing.problem; }
  [[nodiscard]] bool is_gradient() const { return problem().pass == Pass::grad_weight; }
  [[nodiscard]] int feature_panels(const Shape& shape) const {
    return packing.feature_columns ? shape.column_panels : shape.row_panels();
  }
};

struct Tiling {
  Shape shape;
  int parts = 1;
  int rounds = 1;  // of launches whose parts are added up together: the pieces of a weight gradient
  i64 tiles = 0;
  double steps = 0;  // of a block, on average
  bool flushes = false;
  bool twin_lanes = false;
  int shared_bytes = 0;
  int resident_blocks = 0;
  double estimate_us = 0;

  [[nodiscard]] int all_parts() const { return parts * rounds; }
  [[nodiscard]] std::size_t partial_bytes() const {
    return all_parts() == 1 ? 0 : sizeof(float) * all_parts() * tiles * shape.rows() * shape.columns();
  }
  [[nodiscard]] int adding_warps() const {
    return lesser(ceil_div(all_parts(), 8), twin_lanes ? most_twinned_threads / 32 : most_adding_warps);
  }
};

/// All that fit on the card.
std::vector<Tiling> tilings_for(const Task& task, const Gpu& card);

double estimate_us(const Task& task, const Tiling& tiling, const Gpu& gpu);

/// The places that the first phase has in a cell, which no other exceeds.
inline i64 cell_length(const Geometry& geometry, Pass pass, int index) {
  const Axis& axis = geometry.axes[index];
  return ceil_div(pass == Pass::grad_input ? ceil_div(axis.input, axis.stride) : axis.output, geometry.tiles[index]);
}

std::optional<Refusal> lacks_engine(Engine engine, DType dtype, const Gpu& gpu);

/// Gives a launch its grid, and the constants of the pipeline.
void add_tiling(Engine engine, const Tiling& tiling, Launch& launch);

std::string label_of(const Tiling& tiling);

/// The product's launch and, if it is summed in parts, the one that adds them up.
std::vector<Launch> launches_of(const Task& task, const Tiling& tiling);

}  // namespace chanwise::dense_conv::gemm
