// Which register tiles suit a problem.
#include <algorithm>
#include <numeric>

#include "core/activation.h"
#include "ops/depthwise/direct/task.h"

namespace chanwise::depthwise::direct {
namespace {

// Of a thread's 255 registers. The rest is a margin for the error of `registers_of`.
constexpr int most_registers = 240;
// The most with which a multiprocessor holds twelve warps rather than eight.
constexpr int twelve_warp_registers = 168;
// Multiply-adds in a kernel's loop, which bound the time that it takes to compile.
constexpr int most_products = 1600;

int remainder_of(i64 number, int divisor) { return static_cast<int>(number - floor_div(number, divisor) * divisor); }

Pace pace_of(const Axis& axis, bool keeps_dilation) {
  return {.taps = static_cast<int>(axis.taps),
          .stride = static_cast<int>(axis.stride),
          .spread = static_cast<int>(axis.spread),
          .dilation = keeps_dilation ? static_cast<int>(axis.dilation) : 1};
}

// The lead makes a step end on the last row that its oldest output needs, or start on the first that its newest does.
Pace row_pace_of(const Axis& axis, int taps) {
  Pace pace = pace_of(axis, axis.spread > 1);
  pace.taps = taps;
  pace.lead = pace.spread > 1 ? -remainder_of(axis.pad, pace.spread) : remainder_of(-pace.span(), pace.stride);
  return pace;
}

// Phases would scatter neighbouring columns, so a short dilated filter keeps its gaps where columns move in grains.
bool keeps_column_dilation(const Task& task) {
  constexpr int longest_span = 32;
  const Axis& axis = task.geometry.axes[2];
  return axis.spread > 1 || (task.grains.input_columns > 1 && axis.taps * axis.dilation <= longest_span);
}

Tile tile_of(const Task& task, Method method, int channels, int columns) {
  const Axis& across = task.geometry.axes[2];
  Tile tile{.method = method,
            .channels = channels,
            .columns = round_up(columns, static_cast<int>(across.spread)),
            .depth_taps = static_cast<int>(task.geometry.axes[0].taps),
            .row_pace = row_pace_of(task.geometry.axes[1], static_cast<int>(task.geometry.axes[1].taps)),
            .column_pace = pace_of(across, keeps_column_dilation(task))};
  Pace& pace = tile.column_pace;
  if (pace.dilation == across.dilation) {
    tile.input_grain = std::gcd(task.grains.input_columns, tile.columns * pace.stride / pace.spread);
    tile.output_grain = std::gcd(task.grains.output_columns, tile.columns);
  }
  // The lead puts a window's column 0 at the start of a grain.
  pace.lead = remainder_of(-across.pad, pace.spread * tile.input_grain);
  return tile;
}

int layers_of(const Task& task, const Tile& tile) {
  return tile.method == Method::patch ? 1 : tile.depth_taps * static_cast<int>(task.geometry.summands);
}

int passes_of(const Tile& tile) { return tile.method == Method::backward ? 2 : 1; }

int taps_held(const Task& task, const Tile& tile) {
  const int rows = tile.method == Method::patch ? 1 : tile.row_pace.taps;
  return tile.channels * layers_of(task, tile) * rows * tile.column_pace.taps;
}

// The numbers that the stages keep for each channel.
int stage_numbers(const Task& task) {
  const Stages& stages = task.stages;
  return (stages.prologue || (stages.sums && task.filters_gradient) ? 2 : 0) + (stages.normalizes ? 2 : 0) +
         (stages.norm_gradient ? 4 + int{stages.mean_gradient.has_value()} : 0) + (stages.sums ? 3 : 0);
}

// The registers that some columns take as they come from memory.
int words_of(const Task& task, const Tile& tile, int columns, int grain) {
  return ceil_div(columns, grain) * ceil_div(grain * tile.channels * task.element_bytes, 4);
}

// For both halves: the filter and its gradient, the open rows of x and dx, and a row of the convolution's gradient.
// The loads in flight take the place of what that row no longer needs.
int gated_backward_registers(const Task& task, const Tile& tile) {
  const int wide = tile.window_columns() + tile.column_pace.taps - 1;
  const int sums = 2 * taps_held(task, tile) + 2 * tile.channels * (tile.row_pace.taps * (wide + tile.columns) + 2);
  return sums * task.sum_bytes / 4 + 76;
}

// The factors are a fit to what NVRTC 13 allots for sm_90.
int registers_of(const Task& task, const Tile& tile) {
  if (task.stages.gate && task.sums_weights) return gated_backward_registers(task, tile);
  const auto words = [&](int columns, int grain) { return words_of(task, tile, columns, grain); };
  const Pace& pace = tile.row_pace;
  const bool patch = tile.method == Method::patch;
  const int windows = tile.ahead * (patch ? 1 : pace.stride) * layers_of(task, tile);
  // A norm's gradient needs the saved output beside dy.
  const int saved_windows = task.stages.norm_gradient && task.filters_gradient ? windows : 0;
  const bool saves_rows = task.stages.norm_gradient && !task.filters_gradient;
  const int output_rows = tile.ahead * (task.addends + int{task.sums_weights} + int{saves_rows}) * pace.spread +
                          (task.stages.sums && task.sums_weights ? pace.lag() * pace.spread : 0);
  const int in_flight = (windows + saved_windows) * words(tile.window_columns(), std::min(tile.input_grain, 2)) +
                        output_rows * words(tile.columns, tile.output_grain);
  const int rows = patch ? tile.rows : ceil_div(pace.span(), pace.stride) * task.halves();
  const int sums = passes_of(tile) * (taps_held(task, tile) + tile.channels * rows * tile.columns) +
                   tile.channels * (tile.window_columns() + stage_numbers(task));
  const int mapped_columns = task.geometry.axes[2].outside != Outside::zeros ? 2 * tile.window_columns() : 0;
  const int row_labels = tile.window_columns() + tile.columns;
  const int labels = task.label_bytes == 0 ? 0 : tile.window_columns() + rows * tile.columns + windows * row_labels + 6;
  return labels +
         static_cast<int>((tile.method == Method::gradient ? 1.1 : 1.0) * sums * task.sum_bytes / 4 +
                          1.25 * in_flight) +
         5 * windows + mapped_columns + (task.stages.any() ? 26 : 16);
}

int products_of(const Task& task, const Tile& tile) {
  return passes_of(tile) * taps_held(task, tile) * tile.columns / tile.column_pace.spread *
         std::max(tile.ahead, tile.rows);
}

// Adds the tile if it fits, and tells whether it did.
bool offer(const Task& task, Tile tile, std::vector<Tile>& tiles) {
  tile.registers = registers_of(task, tile);
  if (tile.registers > most_registers || products_of(task, tile) > most_products) return false;
  tiles.push_back(tile);
  return true;
}

bool is_one_row(const Task& task) { return task.geometry.axes[1].input == 1 && task.geometry.axes[1].taps == 1; }

// With channels innermost, 7 columns divide the planes of most networks, but a warp fills its sectors from pixels
// smaller than one only by taking single columns. Under a filter of one column, neighbours share no inputs.
std::vector<int> columns_across_channels(const Task& task) {
  if (task.channels * task.element_bytes < 32) return {4, 1};
  // Stages make a halo dearer.
  if (task.sums_weights && task.writes_images) return task.stages.any() ? std::vector{4} : std::vector{4, 2};
  if (task.geometry.axes[2].taps == 1) return {2, 1};
  return {task.geometry.axes[2].spread > 1 || task.stages.gate ? 8 : 7, 4};
}

// Otherwise a warp's accesses scatter if a thread takes more than one grain, unless the filter has enough taps to hide
// that. Each grain has kernels of its own, so there is mostly one choice: 4 columns follow 8 only for want of
// registers.
std::vector<int> columns_along_rows(const Task& task, i64 taps) {
  // A signal has no rows to spread a thread's setup over. With many phases, the lanes take one each and stay together.
  constexpr int many_phases = 8;
  if (is_one_row(task) && task.geometry.axes[2].dilation >= many_phases && !keeps_column_dilation(task)) return {16, 8};
  const int grain = task.grains.output_columns;
  if (task.geometry.axes[2].stride == 1 && grain >= (taps > few_taps ? 4 : 8)) return {8, 4};
  if (grain == 1 && taps <= few_taps) return {4, 2};
  return {4};
}

// For a tile whose registers hold no second step's loads.
Tile prefetching(Tile tile) {
  tile.prefetch = 2;
  return tile;
}

// Only filters that are bound by memory gain from a third step. A plane with its channels innermost gains more from
// loads in flight than from resident warps, and under a filter of one column a step has very few.
Tile with_loads_ahead(const Task& task, Tile tile, i64 taps) {
  // With stages as well, many taps leave so few registers that the assembler delays a second step's loads.
  if (task.stages.any() && task.channels_inner && taps > few_taps && tile.column_pace.taps > 1)
    return prefetching(tile);
  if (task.stages.gate && tile.column_pace.taps > 1 && !is_one_row(task)) return prefetching(tile);
  const int registers = task.channels_inner && tile.depth_taps == 1 ? most_registers : twelve_warp_registers;
  tile.ahead = taps * task.halves() > few_taps ? 2 : 3;
  if (task.channels_inner && tile.column_pace.taps == 1 && taps > 4) tile.ahead = task.sums_weights ? 4 : 8;
  if (is_one_row(task)) tile.ahead = 1;
  while (tile.ahead > 1 &&
         (registers_of(task, tile) > registers || (tile.ahead > 3 && products_of(task, tile) > most_products)))
    --tile.ahead;
  return tile;
}

// A norm's gradient is worked out again on the halo. Behind a curve, that costs more than loads in flight gain.
void offer_wide_backward(const Task& task, std::vector<Tile>& tiles) {
  const Axis& across = task.geometry.axes[2];
  const bool is_dear =
      task.stages.norm_gradient && task.stages.after != Activation::identity && !traits_of(task.stages.after).is_clamp;
  if (!is_dear || !task.channels_inner || task.grains.channels < 2 || across.spread > 1 || across.output < 7) return;
  for (const int columns : {8, 7}) offer(task, prefetching(tile_of(task, Method::backward, 2, columns)), tiles);
}

// Tells whether the filter leaves a march enough registers to run well.
bool offer_marches(const Task& task, std::vector<Tile>& tiles) {
  const Method method = !task.sums_weights ? Method::march : task.writes_images ? Method::backward : Method::gradient;
  const auto& [depth, height, width] = task.geometry.axes;
  const i64 taps = depth.taps * height.taps * width.taps;
  const bool is_signal = task.channels_inner && width.output == 1;
  // Memory wants wide accesses, and many taps leave no registers for more channels.
  const int most_channels = std::min(task.grains.channels, taps * task.halves() <= few_taps ? 4
                                                           : taps * task.halves() <= 36     ? 2
                                                                                            : 1);
  bool roomy = false;
  for (int channels = most_channels; channels >= std::max(most_channels / 2, 1); channels /= 2) {
    for (const int columns : task.channels_inner ? columns_across_channels(task) : columns_along_rows(task, taps)) {
      const Tile tile = tile_of(task, method, channels, is_signal ? 1 : columns);
      const bool offered = offer(task, with_loads_ahead(task, tile, taps), tiles);
      roomy = roomy || (offered && registers_of(task, tile) <= twelve_warp_registers);
      if (is_signal || (roomy && columns == 8 && !task.channels_inner)) break;
    }
    // With fewer channels, those that prefetch only have more instructions.
    if (!tiles.empty() && tiles.back().prefetch > 0 && !task.takes_short_bands) break;
  }
  if (method == Method::backward) offer_wide_backward(task, tiles);
  return roomy;
}

// The sums of a large filter's gradient are split into as few equal sections as fit.
void offer_row_sections(const Task& task, Tile tile, std::vector<Tile>& tiles) {
  const Axis& down = task.geometry.axes[1];
  for (int sections = 1; sections <= down.taps; ++sections) {
    tile.row_pace = row_pace_of(down, static_cast<int>(ceil_div(down.taps, sections)));
    if (offer(task, tile, tiles)) return;
  }
}

// Narrower sections leave registers for more rows, over which each load then spreads.
void offer_sections(const Task& task, int columns, std::vector<Tile>& tiles) {
  constexpr int narrow_taps = 16;
  Tile tile = tile_of(task, Method::gradient, 1, columns);
  tile.depth_taps = 1;
  offer_row_sections(task, tile, tiles);
  int& taps = tile.column_pace.taps;
  if (taps <= narrow_taps) return;
  taps = round_up(ceil_div(taps, ceil_div(taps, narrow_taps)), tile.input_grain);
  offer_row_sections(task, tile, tiles);
}

void offer_patches(const Task& task, int columns, std::vector<Tile>& tiles) {
  Tile tile = tile_of(task, Method::patch, 1, columns);
  for (const int rows : {4, 1}) {
    tile.rows = round_up(rows, tile.row_pace.spread);
    if (offer(task, tile, tiles)) return;
  }
}

// A layer's inputs, its taps and the sums of the rows that are open.
int one_shot_registers(const Task& task, const Tile& tile) {
  const int layers = layers_of(task, tile);
  const int in_flight = std::min(layers, 2) * tile.window_rows() *
                            words_of(task, tile, tile.window_columns(), std::min(tile.input_grain, 2)) +
                        task.addends * tile.rows * words_of(task, tile, tile.columns, tile.output_grain);
  const int open_rows = layers > 1 || task.sums_weights ? tile.rows : std::min(tile.rows, tile.row_pace.taps);
  const int sums = taps_held(task, tile) + tile.channels * (open_rows * tile.columns / 2 + stage_numbers(task));
  return in_flight + sums * task.sum_bytes / 4 + (task.sums_weights ? 48 : 20);
}

// Adds the tile if it fits, and tells whether it did.
bool offer_one_shot(const Task& task, int channels, int rows, int columns, std::vector<Tile>& tiles) {
  const int most_channels = std::min(task.grains.channels, task.sums_weights ? channels : task.weight_grain);
  const Method method = task.sums_weights ? Method::one_shot_gradient : Method::one_shot;
  Tile tile = tile_of(task, method, std::min(channels, most_channels), columns);
  tile.rows = round_up(rows, tile.row_pace.spread);
  constexpr int most_input_rows = 128;  // each has code of its own
  const int input_rows = tile.row_pace.end_input(tile.rows) - tile.row_pace.first_input();
  if (task.geometry.summands * input_rows > most_input_rows) return false;
  tile.registers = one_shot_registers(task, tile);
  if (tile.registers > most_registers || products_of(task, tile) / tile.row_pace.spread > most_products) return false;
  tiles.push_back(tile);
  return true;
}

// Stages on the inputs would be computed again for each halo, and sums need a block to stay. With a gate, a march is
// faster.
bool suits_one_shot(const Task& task, i64 taps) {
  constexpr int most_taps = 128;
  const Stages& stages = task.stages;
  if (stages.prologue || stages.norm_gradient || stages.sums || stages.gate || task.label_bytes > 0) return false;
  if (task.geometry.axes[0].taps > 1 || is_one_row(task) || taps > most_taps) return false;
  return task.sums_weights ? !task.writes_images : task.weight_grain > 0;
}

// The shapes are the best of some twenty on an H200.
void offer_one_shots(const Task& task, std::vector<Tile>& tiles) {
  const auto& [depth, height, width] = task.geometry.axes;
  const i64 taps = depth.taps * height.taps * width.taps * task.geometry.summands;
  if (!suits_one_shot(task, taps)) return;
  const auto offer = [&](int channels, int rows, int columns) {
    return offer_one_shot(task, channels, rows, columns, tiles);
  };
  if (height.output == 1) {  // A filter as tall as its image leaves a march nothing to use twice.
    if (width.output > 1) offer(2, 1, 2);
    if (!offer(2, 1, 1)) offer(1, 1, 1);
  } else if (!task.channels_inner) {
    const int columns = std::clamp(task.grains.output_columns, 2, 8);
    // A strided filter of 7x7 is bound by its instructions, of which a march has fewer.
    if (task.sums_weights || (taps > 2 * few_taps && width.stride * width.spread > 1)) return;
    if (!offer(1, 8, columns)) offer(1, 2, std::min(columns, 4));
  } else if (width.output == 1) {
    if (!task.sums_weights && taps <= few_taps) offer(4, 16, 1);
  } else if (width.dilation > 4) {  // Each phase has only a few pixels.
    offer(4, 3, 3);
  } else if (task.sums_weights) {
    if (taps <= few_taps) offer(2, 2, 4), offer(2, 4, 4);
  } else {
    if (width.spread == 1 || !offer(2, 4, 8)) offer(2, 2, 4);
    if (taps <= few_taps && std::min(task.grains.channels, task.weight_grain) >= 4) offer(4, 2, 4);
  }
}

// The halo is convolved again, so the widest tile that fits is the best, unless its single elements scatter.
void offer_gated_backward(const Task& task, std::vector<Tile>& tiles) {
  const auto offer_columns = [&](int columns) {
    return offer(task, prefetching(tile_of(task, Method::backward, 1, columns)), tiles);
  };
  if (task.channels_inner && task.geometry.axes[2].output == 1) {
    offer_columns(1);
    return;
  }
  if (task.channels_inner) offer_columns(7);
  const bool scatters = !task.channels_inner && task.grains.output_columns == 1;
  for (int columns = scatters ? 4 : 8; columns >= 2; columns /= 2) {
    if (offer_columns(columns)) return;
  }
}

}  // namespace

std::vector<Tile> tiles_for(const Task& task) {
  std::vector<Tile> tiles;
  if (task.stages.gate && task.sums_weights) {
    offer_gated_backward(task, tiles);
    return tiles;
  }
  offer_one_shots(task, tiles);
  if (offer_marches(task, tiles) || (task.sums_weights && task.writes_images) || task.stages.any()) return tiles;
  // What is left is barely worth trying, so the kernels for large filters compete with it.
  for (const int columns : {8, 4}) (task.sums_weights ? offer_sections : offer_patches)(task, columns, tiles);
  return tiles;
}

}  // namespace chanwise::depthwise::direct
