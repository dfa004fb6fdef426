// A problem in the terms of the tiled kernels, and the choices that make a schedule of it.
#pragma once

#include <vector>

#include "ops/correlation/problem.h"
#include "ops/correlation/tiled/tiled_parameters.h"

namespace chanwise::correlation::tiled {

struct Task {
  Sides sides;
  Shape given;  // what follows from the problem alone
  bool difference = false;
  bool flushes = false;         // as in products.cuh
  bool channels_inner = false;  // in the images
  bool entries_inner = false;   // in the volume
  // The most elements that one aligned access can move, if a tile's columns are neighbours.
  int channel_grain = 1;
  int column_grain = 1;
  int result_grain = 1;
  int volume_grain = 1;
  double bytes = 0;
};

struct Tiling {
  Shape shape;
  Cut rows;
  Cut columns;
  int chunks = 0;
  int column_grain = 1;
  int result_grain = 1;
  int volume_batch = 1;  // rows of a section that a thread has in flight
  int resident_blocks = 0;
  i64 blocks = 0;
  double estimate_us = 0;

  /// How many groups of channels a thread fetches of a tile of so many pixels.
  [[nodiscard]] int turns(int pixels) const {
    return ceil_div(pixels / column_grain * shape.groups(), shape.threads());
  }
};

/// All that fit on the card.
std::vector<Tiling> tilings_for(const Task& task, const Gpu& gpu);

double estimate_us(const Task& task, const Tiling& tiling, const Gpu& gpu);

}  // namespace chanwise::correlation::tiled
