// The tiles worth trying. They do not depend on the image's size, so images of many sizes share a few kernels.
#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "ops/correlation/tiled/task.h"
#include "ops/shared/cost.h"

namespace chanwise::correlation::tiled {
namespace {

constexpr int most_threads = 512;
constexpr int most_registers = 255;  // by the estimate, beyond which kernels spill
constexpr int most_phases = 4;
constexpr int most_slope = 8;
// With the 7 columns that a band's last pixel adds and one of lead, that is two matrices of the backward pass.
constexpr int most_section_columns = 24;
constexpr int most_section_rows = 11;
constexpr int volume_loads = 32;  // in flight for each thread
constexpr i64 most_blocks = 1 << 30;

Cut cut_of(const Reach& reach, bool backward, int length, int phases, int section) {
  const i64 stride = backward ? 1 : reach.window.stride;
  const i64 results = backward ? reach.window.input : reach.window.output;
  const i64 step = reach.patch_dilation / std::gcd(stride, reach.patch_dilation) / phases;
  return {.input = static_cast<int>(reach.window.input),
          .results = static_cast<int>(results),
          .own_step = static_cast<int>(step * stride),
          .other_step = static_cast<int>(reach.patch_dilation / phases),
          .phases = Divisor::of(static_cast<int>(step)),
          .tiles = Divisor::of(static_cast<int>(ceil_div(results, step * length))),
          .sections = Divisor::of(static_cast<int>(ceil_div(reach.patch, section)))};
}

// So many columns load as one if every tile starts at a multiple of them. A lead can see to that for the other tile.
bool join_columns(const Task& task, Tiling& tiling, int grain) {
  Shape& shape = tiling.shape;
  const Axis& window = task.sides.geometry.axes[1].window;
  const auto rest = [&](i64 number) { return static_cast<int>(number & (grain - 1)); };
  const int lead = rest(task.sides.at[0].first_shift[1]);
  if (task.column_grain < grain || tiling.columns.own_step != 1 || tiling.columns.other_step != 1) return false;
  if (!shape.backward && (rest(window.pad) != 0 || (window.taps > 1 && rest(window.dilation) != 0))) return false;
  if (tiling.columns.sections.value > 1 && rest(i64{shape.section_columns} * shape.phases) != 0) return false;
  if (rest(task.sides.at[task.sides.count - 1].first_shift[1]) != lead) return false;
  tiling.column_grain = grain;
  shape.lead = lead;
  return true;
}

void choose_loads(const Task& task, Tiling& tiling) {
  Shape& shape = tiling.shape;
  const bool is_plain = shape.tensor_cores && !shape.windowed && tiling.columns.own_step == 1;
  shape.copies_tiles =
      is_plain && shape.element_bytes == 2 && shape.phases == 1 && join_columns(task, tiling, copied_columns);
  if (!shape.copies_tiles && shape.element_bytes <= 4) join_columns(task, tiling, 2);
  const auto& [down, across] = task.sides.geometry.axes;
  shape.copies_volume = is_plain && shape.backward && task.volume_grain >= copied_columns && down.window.stride == 1 &&
                        across.window.stride == 1;
}

int registers_of(const Task& task, const Tiling& tiling) {
  const Shape& shape = tiling.shape;
  const int access_bytes = task.channel_grain * tiling.column_grain * shape.element_bytes;
  const int turn = shape.copies_tiles ? 0 : group_channels / task.channel_grain * ceil_div(access_bytes, 4);
  const int words = shape.sum_bytes() / 4;
  const int copies = task.flushes ? 2 : 1;  // of the sums
  if (shape.backward) {
    const int sums = shape.tensor_cores ? 4 * shape.groups()
                                        : shape.thread_rows * thread_channels * words * (task.difference ? 2 : 1);
    return copies * sums + tiling.turns(shape.other_pixels()) * turn +
           (shape.copies_volume ? 12 : tiling.volume_batch * shape.section_columns * words) + 40;
  }
  const int sums = shape.tensor_cores ? (shape.row_slope + shape.team_rows) * shape.band_width() / 2
                                      : shape.thread_rows * (shape.team_rows * shape.section_columns * words + 4);
  return copies * sums + (tiling.turns(shape.pixels()) + tiling.turns(shape.other_pixels())) * (turn + 2) +
         (shape.copies_tiles ? 36 : 56);
}

void offer(const Task& task, const Shape& shape, const Gpu& gpu, std::vector<Tiling>& tilings) {
  const int threads = shape.threads();
  if (threads < 64 || threads > most_threads || threads % 32 != 0) return;
  const Geometry& geometry = task.sides.geometry;
  Tiling tiling{.shape = shape,
                .rows = cut_of(geometry.axes[0], shape.backward, shape.rows, 1, shape.section_rows),
                .columns = cut_of(geometry.axes[1], shape.backward, shape.width(), shape.phases, shape.section_columns),
                .chunks = static_cast<int>(ceil_div(geometry.channels, shape.channels))};
  choose_loads(task, tiling);
  if (shape.layers_inner || tiling.columns.phases.value == 1)
    tiling.result_grain = std::min(task.result_grain, pixel_bytes / shape.sum_bytes());
  tiling.volume_batch =
      even_part(ceil_div(shape.section_rows * shape.pixels(), threads), volume_loads / shape.section_columns);

  const int registers = registers_of(task, tiling);
  const int shared_bytes = tiling.shape.shared_bytes(tiling.chunks);
  // Copies of under 16 bytes pass through the L1 cache, which has what shared memory leaves.
  const int room = tiling.shape.copies_tiles ? gpu.shared_bytes_per_block * 7 / 8 : gpu.shared_bytes_per_block;
  if (registers > most_registers || shared_bytes > room) return;
  tiling.resident_blocks = resident_blocks(
      {.threads = threads, .shared_bytes = shared_bytes, .resident_threads = resident_threads(registers)}, gpu);
  double blocks = static_cast<double>(geometry.images) * (shape.backward ? task.sides.count * tiling.chunks : 1);
  for (const Cut& cut : {tiling.rows, tiling.columns})
    blocks *= 1.0 * cut.phases.value * cut.tiles.value * (shape.backward ? 1 : cut.sections.value);
  if (tiling.resident_blocks == 0 || blocks > most_blocks) return;
  tiling.blocks = static_cast<i64>(blocks);
  tiling.estimate_us = estimate_us(task, tiling, gpu);
  tilings.push_back(tiling);
}

// Every way to share out the patch's rows and the channels, for a tile.
void offer_divisions(const Task& task, Shape shape, const Gpu& gpu, std::vector<Tiling>& tilings) {
  const Geometry& geometry = task.sides.geometry;
  const i64 patch = geometry.axes[0].patch;
  const int fewest_channels = !shape.backward && shape.tensor_cores && shape.element_bytes == 2 ? 32 : 16;
  for (shape.team_rows = 1; shape.team_rows <= most_section_rows; ++shape.team_rows) {
    if (even_part(patch, shape.team_rows) != shape.team_rows || shape.team_rows < std::min<i64>(patch, 2)) continue;
    const i64 all_teams = ceil_div(patch, shape.team_rows);
    for (int teams = 1; teams <= (shape.backward ? 1 : 4); ++teams) {
      if (even_part(all_teams, teams) != teams) continue;
      shape.section_rows = teams * shape.team_rows;
      for (shape.channels = fewest_channels; shape.channels <= (shape.backward ? 128 : 2 * fewest_channels);
           shape.channels *= 2) {
        offer(task, shape, gpu, tilings);
        if (shape.channels >= geometry.channels) break;
      }
    }
  }
}

}  // namespace

std::vector<Tiling> tilings_for(const Task& task, const Gpu& gpu) {
  constexpr auto tiles = std::to_array<std::pair<int, int>>(
      {{4, 8}, {8, 8}, {2, 16}, {4, 16}, {8, 16}, {16, 16}, {2, 32}, {4, 32}, {8, 32}, {2, 64}, {4, 64}});
  const Reach& across = task.sides.geometry.axes[1];
  Shape shape = task.given;
  std::vector<Tiling> tilings;
  if (std::max(shape.row_slope, shape.column_slope) > most_slope) return tilings;
  shape.section_columns = even_part(across.patch, most_section_columns);
  // A block that takes all phases reads and writes whole sectors.
  std::vector<int> phases{1};
  if ((shape.backward || across.window.stride == 1) && across.patch_dilation > 1 &&
      across.patch_dilation <= most_phases) {
    phases.push_back(static_cast<int>(across.patch_dilation));
  }
  for (const auto& [rows, columns] : tiles) {
    for (const int count : phases) {
      for (const int thread_rows : shape.tensor_cores ? std::vector{2} : std::vector{1, 2, 4}) {
        shape.rows = rows;
        shape.columns = columns;
        shape.phases = count;
        shape.thread_rows = thread_rows;
        if (thread_rows <= rows) offer_divisions(task, shape, gpu, tilings);
      }
    }
  }
  return tilings;
}

}  // namespace chanwise::correlation::tiled
