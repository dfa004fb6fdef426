// The planner of forward.cu and backward.cu. The ranking of its tiles depends on the channels and the layout, but not
// on the number of pixels. So a layer compiles one kernel a pass, and an image's bits are the same in any batch.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "core/line.h"
#include "ops/layer_norm/problem.h"
#include "ops/shared/cost.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::layer_norm {
namespace {

constexpr int most_registers = 128;  // with which a multiprocessor holds the largest block
constexpr int most_threads = 512;

struct Tile {
  int width;
  int runs;
  int across;
  int down;

  [[nodiscard]] int threads() const { return across * down; }
};

class Planner {
 public:
  Planner(const LayerNorm& problem, const Request& request)
      : problem_(problem),
        request_(request),
        arrangement_(arrangement_of(problem)),
        backward_(!is_forward(problem)),
        input_bytes_(size_of(problem.input.dtype)),
        output_bytes_(size_of(problem.output.dtype)),
        sum_bytes_(std::max(input_bytes_, 4)),
        channels_(problem.input.sizes[1]) {}

  /// For each shape of a block, the fewest runs that hold all channels, or else as many as fit its registers.
  [[nodiscard]] std::vector<Tile> tiles() const {
    std::vector<Tile> tiles;
    const int widest = matrix::widest_run(arrangement_);
    for (int width = widest; width >= std::max(widest / (arrangement_.row_major ? 2 : 4), 1); width /= 2) {
      for (int threads = 128; threads <= most_threads; threads *= 2) {
        for (int across = 1; across <= threads; across *= 2) {
          Tile tile{.width = width, .runs = 0, .across = across, .down = threads / across};
          for (const int runs : {1, 2, 3, 4, 6, 8, 12, 16}) {
            if (is_whole(tile) || !fits({width, runs, across, tile.down})) break;
            tile.runs = runs;
          }
          // In rounds, a block takes no more pixels than make up a cache line, so that they stay in the L2 cache.
          const int line_pixels = arrangement_.row_major ? 1 : 128 / arrangement_.widest_element();
          if (is_whole(tile) || (tile.runs > 0 && tile.down * rows_of(tile) <= line_pixels)) tiles.push_back(tile);
          if (tile.runs == 1 && is_whole(tile)) break;
        }
      }
    }
    return tiles;
  }

  /// Its time over that of the memory. The numbers follow sweeps of 96 to 4,096 channels on an H100.
  [[nodiscard]] double slowdown_of(const Tile& tile) const {
    const Gpu& gpu = *request_.gpu;
    const bool row_major = arrangement_.row_major;
    const int read_bytes = input_bytes_ + (backward_ ? output_bytes_ : 0);
    const double bytes = input_bytes_ + output_bytes_ + (backward_ ? input_bytes_ : 0);
    const double sweeps = is_whole(tile) ? 1 : 3;
    const double values = tile.runs * tile.width * std::min(static_cast<double>(channels_) / columns_of(tile), 1.0);
    const double cycles = values * bytes * gpu.multiprocessors * gpu.cycles_per_us / gpu.bytes_per_us;  // of a thread

    const int lanes = team_lanes(tile), exchanges = std::countr_zero(static_cast<unsigned>(lanes));
    const int per_sum = lanes < tile.across ? 4 * exchanges + 4 + 2 * tile.across / lanes / lanes : 2 * exchanges;
    const double instructions = 60 + tile.runs * (12 * sweeps + tile.width * (backward_ ? 17 : 9)) +
                                rows_of(tile) * (backward_ ? 5 : 3) * (per_sum + 3);
    const double issuing = 0.7 * instructions / 128 / cycles;
    const double bytes_in_flight = resident_blocks_of(tile) * tile.threads() * values * read_bytes;
    const double waiting = (backward_ && !copies_ahead(tile) ? 16384 : 8192) * sweeps / bytes_in_flight;

    // A warp's access should take at least two sectors from each place.
    const int segment = (row_major ? tile.across : tile.down) * tile.width * std::min(input_bytes_, output_bytes_);
    const double scattering = row_major && tile.runs == 1 ? 0 : 0.14 * std::max(64.0 / segment - 1, 0.0);
    // An operand of the other layout takes an access, and a line of L1, for each element or each pixel's channels.
    const bool gathers = backward_ && !row_major && step_of(problem_.output, 1) == 1;
    const double gathering = gathers ? 2.0 / (is_crossed(tile) ? tile.runs : 1) : 0;
    // A thread that holds more makes a small problem too few blocks.
    const double coarseness = 0.012 * std::max(tile.runs - 3, 0);
    const double barriers = lanes < tile.across ? 4e-4 * tile.threads() : 0;
    // Each block of the backward pass leaves a part to add up.
    const double parts = backward_ ? std::min(0.01 * static_cast<double>(channels_), 10.0) / tile.threads() : 0;
    return std::hypot(1 + scattering + gathering + 0.5 * (sweeps - 1), issuing, waiting) + coarseness + barriers +
           parts;
  }

  [[nodiscard]] std::optional<Schedule> schedule_of(const Tile& tile) const {
    const Gpu& gpu = *request_.gpu;
    const DType parameter = first_parameter(problem_).dtype;
    Parameters parameters{
        .matrix = arrangement_.matrix,
        .tiles = std::max<i64>(ceil_div(arrangement_.matrix.rows.count, tile.down * rows_of(tile)), 1),
        .share = 1 / static_cast<double>(channels_),
        .epsilon = problem_.epsilon,
        .sums = sums()};
    const bool has_sums = parameters.sums.results > 0;
    i64 blocks = std::min<i64>(parameters.tiles, most_looping_blocks / 2);
    if (has_sums) {
      int most =
          std::min(resident_blocks_of(tile) * gpu.multiprocessors, most_parts(parameters.sums, parameter, request_));
      // Two parts are smaller than the operands of two pixels, so only the caller's limit can rule them out.
      if (!is_whole(tile) && parameters.tiles > 1 && most == 1) {
        if (request_.workspace_limit / 2 / sum_bytes_ < static_cast<std::size_t>(channels_ * parameters.sums.results))
          return {};
        most = 2;
      }
      blocks = parameters.sums.parts = even_part(parameters.tiles, most);
    }
    Launch launch{.kernel = {.file = backward_ ? "ops/layer_norm/backward.cu" : "ops/layer_norm/forward.cu",
                             .entry = backward_ ? "layer_norm_backward" : "layer_norm_forward",
                             .constants = {{"Element", problem_.input.dtype},
                                           {"Output", problem_.output.dtype},
                                           {"Parameter", parameter},
                                           {"ACROSS", tile.across},
                                           {"DOWN", tile.down},
                                           {"RUNS", tile.runs},
                                           {"WHOLE", is_whole(tile)},
                                           {"RESIDENT_BLOCKS", resident_blocks_of(tile)},
                                           {"WEIGHT", problem_.weight.has_value()},
                                           {"BIAS", problem_.bias.has_value()},
                                           {"SUMS", has_sums},
                                           {"AHEAD", copies_ahead(tile)},
                                           {"CROSSED", is_crossed(tile)}}},
                  .blocks = static_cast<u32>(blocks),
                  .threads = tile.threads(),
                  .shared_bytes = shared_bytes_of(tile),
                  .parameters = bytes_of(parameters)};
    add_tensors(arrangement_, tile.width, (backward_ ? input_gradient_slot : output_slot) + 1, launch,
                is_crossed(tile) ? output_slot : -1);
    if (backward_) {
      launch.pointers.insert(launch.pointers.end(), {weight_gradient_slot, bias_gradient_slot, workspace_slot});
      launch.shifts.resize(launch.pointers.size());
    }
    const double least_us = (has_sums ? 2 : 1) * launch_us + arrangement_.bytes() / gpu.bytes_per_us;
    Schedule schedule{.label = "width=" + std::to_string(tile.width) + number_word("runs", tile.runs) +
                               number_word("across", tile.across) + number_word("down", tile.down),
                      .launches = {launch},
                      .estimate_us = least_us * slowdown_of(tile),
                      .fast = true};
    add_up_parts(parameters.sums, parameter, schedule, weight_gradient_slot, bias_gradient_slot);
    return schedule;
  }

 private:
  [[nodiscard]] int rows_of(const Tile& tile) const { return arrangement_.row_major ? 1 : tile.width; }
  [[nodiscard]] int columns_of(const Tile& tile) const { return tile.across * tile.runs * tile.width / rows_of(tile); }
  [[nodiscard]] bool is_whole(const Tile& tile) const { return columns_of(tile) >= channels_; }

  /// How many of a team's threads are in one warp.
  [[nodiscard]] int team_lanes(const Tile& tile) const {
    return std::clamp(arrangement_.row_major ? 32 : 32 / tile.down, 1, tile.across);
  }

  /// An asynchronous copy takes a run in one access of at least a word.
  [[nodiscard]] bool copies_ahead(const Tile& tile) const {
    return backward_ && is_whole(tile) && tile.width * std::min(input_bytes_, output_bytes_) >= 4 &&
           !is_scattered(arrangement_, input_slot, tile.width) &&
           (!is_scattered(arrangement_, output_slot, tile.width) || can_cross(tile));
  }

  /// Whether a thread's channels of each pixel are one access in the output's gradient.
  [[nodiscard]] bool can_cross(const Tile& tile) const {
    const View& view = problem_.output;
    i64 grain = std::gcd<i64>(view.alignment / output_bytes_, channels_);
    for (std::size_t axis = 0; axis < view.sizes.size(); ++axis)
      grain = axis == 1 ? grain : std::gcd(grain, step_of(view, axis));
    return !arrangement_.row_major && step_of(view, 1) == 1 && grain % tile.runs == 0 && tile.runs * output_bytes_ >= 4;
  }
  [[nodiscard]] bool is_crossed(const Tile& tile) const { return copies_ahead(tile) && can_cross(tile); }

  [[nodiscard]] int registers_of(const Tile& tile) const {
    const int values = tile.runs * tile.width, rows = rows_of(tile);
    const int sums = backward_ ? 2 * values + 2 * values / rows + 5 * rows : values + 4 * rows + 2 * tile.width / rows;
    return 22 + (arrangement_.row_major ? 1 : 3) * tile.runs + sums * sum_bytes_ / 4;
  }

  /// For the teams' exchanges and the next tile, and afterwards for the block's sums.
  [[nodiscard]] int shared_bytes_of(const Tile& tile) const {
    const int exchanges = team_lanes(tile) < tile.across ? (backward_ ? 4 : 2) * rows_of(tile) * sum_bytes_ : 0;
    const int ahead = copies_ahead(tile) ? tile.runs * tile.width * (input_bytes_ + output_bytes_) : 0;
    const int sums = backward_ ? columns_of(tile) / tile.across * sum_bytes_ : 0;
    return std::max((exchanges + ahead) * tile.threads(), sums * (tile.threads() + 1));
  }

  [[nodiscard]] bool fits(const Tile& tile) const {
    return registers_of(tile) <= most_registers && shared_bytes_of(tile) <= request_.gpu->shared_bytes_per_block;
  }

  [[nodiscard]] int resident_blocks_of(const Tile& tile) const {
    return resident_blocks({.threads = tile.threads(),
                            .shared_bytes = shared_bytes_of(tile),
                            .resident_threads = resident_threads(registers_of(tile))},
                           *request_.gpu);
  }

  [[nodiscard]] FilterSums sums() const {
    const auto& weight = problem_.weight_gradient;
    const auto& bias = problem_.bias_gradient;
    return {.filters = channels_,
            .taps = weight ? 1 : 0,
            .results = (weight ? 1 : 0) + (bias ? 1 : 0),
            .dense = !weight || weight->strides[0] == 1,
            .filter_stride = weight ? step_of(*weight, 0) : 0,
            .bias_stride = bias ? step_of(*bias, 0) : 0};
  }

  const LayerNorm& problem_;
  const Request& request_;
  matrix::Arrangement arrangement_;
  bool backward_;
  int input_bytes_;
  int output_bytes_;
  int sum_bytes_;
  i64 channels_;
};

}  // namespace

Verdict plan_streaming(const LayerNorm& problem, const Request& request) {
  if (problem.input.sizes[1] == 0) return std::vector{Schedule{.fast = true}};
  const Planner planner(problem, request);
  std::vector<Tile> tiles = planner.tiles();
  std::ranges::stable_sort(tiles, {}, [&](const Tile& tile) { return planner.slowdown_of(tile); });
  std::vector<Schedule> schedules;
  for (const Tile& tile : tiles) {
    if (auto schedule = planner.schedule_of(tile)) schedules.push_back(std::move(*schedule));
    if (schedules.size() == request.schedules) break;
  }
  if (schedules.empty()) return Refusal{Reason::workspace, "needs a workspace for the sums of so many channels"};
  return schedules;
}

}  // namespace chanwise::layer_norm
