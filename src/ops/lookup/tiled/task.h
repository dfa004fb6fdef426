// What the parts of the tiled lookup's planner share.
#pragma once

#include <optional>
#include <vector>

#include "ops/lookup/problem.h"
#include "ops/lookup/tiled/tiled_parameters.h"

namespace chanwise::lookup::tiled {

struct Task {
  const Lookup& problem;
  const Gpu& gpu;
  bool tensor_cores;
  Geometry geometry = geometry_of(problem);
  Reach reach = reach_of(problem.radius, problem.stereo);
  Order order = Order::of(geometry.levels, reach, strip_rows);
  int element_bytes = size_of(problem.first.dtype);
  int sum_bytes = element_bytes == 8 ? 8 : 4;

  /// With the constants of pixel.cuh.
  [[nodiscard]] Kernel kernel(std::string_view file, std::string_view entry) const {
    return {file,
            entry,
            {{"Element", problem.first.dtype},
             {"Coordinate", problem.coords.dtype},
             {"RADIUS", reach.radius},
             {"STEREO", reach.stereo}}};
  }

  /// Whether its channels move as aligned vectors of 16 bytes.
  [[nodiscard]] bool is_whole(const std::optional<View>& view) const {
    return !view || (element_bytes < 8 && grain_of(*view, 1) * element_bytes == 16);
  }

  /// The most rows of a warp's product that its registers hold.
  [[nodiscard]] int most_rows() const { return 256 / sum_bytes; }

  /// How many blocks a multiprocessor should hold, so that a thread has 128 registers at least.
  [[nodiscard]] int resident(int warps, int shared_bytes) const {
    return std::clamp(gpu.shared_bytes_per_multiprocessor / (shared_bytes + 1024), 1, sum_bytes == 8 ? 1 : 16 / warps);
  }

  /// A multiprocessor's cycles for one multiply-add of a warp's product, loads and conversions included.
  [[nodiscard]] double term_cycles() const { return !tensor_cores ? sum_bytes / 280.0 : element_bytes / 1100.0; }
};

/// Gives a schedule that many more bytes of workspace.
inline Slot reserve(Schedule& schedule, i64 bytes) {
  const Slot slot = workspace_slot_at(schedule.workspace_bytes);
  schedule.workspace_bytes += round_up<std::size_t>(bytes, workspace_grain);
  return slot;
}

/// Adds the launches that sort the pixels, and returns where they leave the keys.
Slot add_sorting(const Task& task, Schedule& schedule);

/// The ways to follow `before` with the lookup or the coordinates' gradient, and with the images' gradients.
std::vector<Schedule> with_forward(const Task& task, const Schedule& before, Slot keys);
std::vector<Schedule> with_backward(const Task& task, Schedule before, Slot keys);

}  // namespace chanwise::lookup::tiled
