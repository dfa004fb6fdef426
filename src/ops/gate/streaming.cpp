// The planner of elementwise.cu and broadcast.cu. Sizes are arguments, so a model compiles a kernel or two for each
// pass.
#include <algorithm>
#include <bit>
#include <cmath>

#include "core/line.h"
#include "ops/gate/problem.h"
#include "ops/shared/cost.h"
#include "ops/shared/partial_sums.h"

namespace chanwise::gate {
namespace {

constexpr int threads = 256;  // at most

class Planner {
 public:
  Planner(const Task& task, const Request& request)
      : task_(task),
        arrangement_(task.arrangement),
        request_(request),
        width_(matrix::widest_run(arrangement_)),
        run_bytes_(width_ * arrangement_.widest_element()) {}

  /// The first has up to 16 bytes of each operand on their way, for each thread.
  [[nodiscard]] std::vector<Schedule> elementwise() const {
    std::vector<Schedule> schedules;
    const int usual = std::min(16 / run_bytes_, task_.is_backward() ? 4 : 8);
    for (const int runs : {usual, 2 * usual}) {
      const Parameters parameters{.matrix = arrangement_.matrix,
                                  .tiles = ceil_div(arrangement_.matrix.columns.count, runs * threads * width_)};
      schedules.push_back({.label = "elementwise" + number_word("runs", runs),
                           .launches = {launch_of(parameters, runs, threads)},
                           .estimate_us = launch_us + memory_us(),
                           .fast = true});
    }
    return schedules;
  }

  [[nodiscard]] std::vector<Schedule> broadcast() const {
    // An image's sums must not depend on how many others there are to fill the card.
    const bool is_fixed = request_.batch_invariant && task_.is_backward();
    const bool per_image = task_.gate_sizes[0] == arrangement_.tensors[input_slot].view.sizes[0];
    const int most = !task_.is_backward()    ? static_cast<int>(most_looping_blocks)
                     : is_fixed && per_image ? 1
                     : columns().rank > 4    ? 1
                                             : most_parts(sums(1), arrangement_.dtype(gate_slot), request_);
    std::vector<std::pair<double, Parameters>> ranked;
    for (Parameters parameters : blocks()) {
      const i64 rows = arrangement_.matrix.rows.count, batch = i64{runs()} * parameters.down * (width_ / run_columns());
      const i64 batches = std::max<i64>(ceil_div(rows, batch), 1);
      parameters.tiles = ceil_div(columns().count, parameters.across * run_columns());
      for (i64 trips = batches;; trips = ceil_div(trips, 2)) {
        if (ceil_div(batches, trips) > most) break;
        parameters.parts = static_cast<int>(ceil_div(batches, trips));
        parameters.part_rows = trips * batch;
        ranked.emplace_back(estimate_of(parameters, trips), parameters);
        if (trips == 1) break;
      }
      if (is_fixed) break;
    }
    std::ranges::stable_sort(ranked, {}, [](const auto& entry) { return entry.first; });
    std::vector<Schedule> schedules;
    for (const auto& [estimate_us, parameters] : std::span(ranked).first(std::min(ranked.size(), request_.schedules))) {
      schedules.push_back(schedule_of(parameters, estimate_us));
    }
    return schedules;
  }

 private:
  [[nodiscard]] const matrix::AxisGroup& columns() const { return arrangement_.matrix.columns; }
  [[nodiscard]] int run_columns() const { return arrangement_.row_major ? width_ : 1; }
  [[nodiscard]] int runs() const { return run_bytes_ >= 8 ? 4 : 8; }
  [[nodiscard]] double memory_us() const { return arrangement_.bytes() / request_.gpu->bytes_per_us; }

  /// The shapes of a block, first the one that reads the longest stretches of memory.
  [[nodiscard]] std::vector<Parameters> blocks() const {
    std::vector<Parameters> shapes;
    const i64 inner = std::max<i64>(arrangement_.inner().sizes[0] / width_, 1);
    for (int most = threads; most >= 4; most /= 2) {
      // Row-major lanes cover a row in equal parts. Others load all their runs at once, if the column is that short.
      const int lanes = arrangement_.row_major
                            ? even_part(inner, most)
                            : static_cast<int>(std::min<u64>(std::bit_ceil<u64>(ceil_div(inner, runs())), most));
      const int others =
          arrangement_.row_major
              ? static_cast<int>(std::clamp<i64>(ceil_div(arrangement_.outer().count, runs()), 1, threads / lanes))
              : threads / lanes;
      // With few rows, a block takes several times the columns.
      const int across = arrangement_.row_major ? lanes * (threads / lanes / others) : others;
      const int down = arrangement_.row_major ? others : lanes;
      if (shapes.empty() || shapes.back().across != across) {
        shapes.push_back({.matrix = arrangement_.matrix, .across = across, .down = down});
      }
    }
    return shapes;
  }

  /// A thread makes `trips` round trips to memory, and one more for its start and its sums.
  [[nodiscard]] double estimate_of(const Parameters& parameters, i64 trips) const {
    constexpr double trip_us = 1;
    constexpr int resident = 3;
    const Gpu& gpu = *request_.gpu;
    const double blocks = static_cast<double>(parameters.tiles) * parameters.parts;
    const double waves = std::max(blocks / (resident * gpu.multiprocessors), 1.0);
    const double block_us = trip_us * (static_cast<double>(trips) + (task_.is_backward() ? 1 : 0.3));
    const int lanes = arrangement_.row_major ? parameters.across : parameters.down;
    const int segment = lanes * width_ * size_of(arrangement_.dtype(input_slot));
    const double scattering = lanes * width_ >= arrangement_.inner().sizes[0] ? 0 : 12.0 / segment;
    // Blocks that live long drift apart in memory. On an H100 that costs a squeeze-and-excitation up to 15%.
    const double drifting = 0.15 * static_cast<double>(trips - 1) / static_cast<double>(trips + 5);
    const double streaming_us = memory_us() * (1 + scattering + drifting);
    // The last blocks leave the card partly idle.
    const double draining_us = waves > 1 ? 0.5 * block_us : 0;
    // However few the columns, adding up takes a round trip for every few hundred parts.
    const double totals_us = adding_us(parameters.parts, columns().count, gpu) + trip_us * parameters.parts / 512;
    return launch_us + std::hypot(streaming_us, 0.7 * waves * block_us) + draining_us +
           (task_.is_backward() ? totals_us : 0);
  }

  [[nodiscard]] Schedule schedule_of(const Parameters& parameters, double estimate_us) const {
    Launch launch = launch_of(parameters, runs(), parameters.across * parameters.down);
    launch.pointers.push_back(workspace_slot);
    launch.shifts.push_back(0);
    const DType dtype = arrangement_.dtype(gate_slot);
    if (task_.is_backward()) launch.shared_bytes = threads * run_columns() * std::max(size_of(dtype), 4);
    Schedule schedule{.label = "broadcast" + number_word("across", parameters.across) +
                               number_word("down", parameters.down) + number_word("parts", parameters.parts),
                      .launches = {launch},
                      .estimate_us = estimate_us,
                      .fast = true};
    if (task_.is_backward())
      add_up_parts(sums(parameters.parts), dtype, schedule, gate_gradient_slot, gate_gradient_slot);
    return schedule;
  }

  /// The columns' three inner axes stand for the taps of a filter.
  [[nodiscard]] FilterSums sums(int parts) const {
    const auto size = [&](int axis) { return axis < columns().rank ? columns().sizes[axis] : 1; };
    const i64* const strides = columns().strides[gate_gradient_slot];
    const i64 taps = size(0) * size(1) * size(2);
    return {.filters = size(3),
            .taps = taps,
            .results = taps,
            .parts = parts,
            .rows = size(1),
            .columns = size(0),
            .filter_stride = strides[3],
            .tap_strides = {strides[2], strides[1], strides[0]}};
  }

  [[nodiscard]] Launch launch_of(const Parameters& parameters, int runs, int block_threads) const {
    const bool broadcast = task_.is_broadcast();
    Launch launch{.kernel = {.file = broadcast ? "ops/gate/broadcast.cu" : "ops/gate/elementwise.cu",
                             .entry = broadcast ? "broadcast_gate" : "elementwise_gate",
                             .constants = {{"Element", arrangement_.dtype(input_slot)},
                                           {"Factor", arrangement_.dtype(gate_slot)},
                                           {"Residual", arrangement_.dtype(residual_slot)},
                                           {"Output", arrangement_.dtype(output_slot)},
                                           {"ACTIVATION", static_cast<int>(task_.activation)},
                                           {"BACKWARD", task_.is_backward()},
                                           {"RESIDUAL", task_.has(residual_slot)},
                                           {"RUNS", runs},
                                           {"THREADS", threads}}},
                  .blocks = static_cast<u32>(std::min<i64>(parameters.tiles * parameters.parts, most_looping_blocks)),
                  .threads = block_threads,
                  .parameters = bytes_of(parameters)};
    add_tensors(arrangement_, width_, matrix::most_operands, launch);
    return launch;
  }

  const Task& task_;
  const matrix::Arrangement& arrangement_;
  const Request& request_;
  int width_;
  int run_bytes_;
};

}  // namespace

Verdict plan_streaming(const Task& task, const Request& request) {
  if (task.arrangement.matrix.columns.count == 0) return std::vector{Schedule{.fast = true}};
  const Planner planner(task, request);
  return best_of(task.is_broadcast() ? planner.broadcast() : planner.elementwise(), request);
}

}  // namespace chanwise::gate
