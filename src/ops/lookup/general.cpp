// The planners of pyramid.cu and volume.cu, which take every problem.
#include <algorithm>
#include <cstdlib>

#include "ops/lookup/problem.h"
#include "ops/shared/cost.h"

namespace chanwise::lookup {
namespace {

constexpr int block_threads = 256;

u32 looping_grid(i64 blocks) { return static_cast<u32>(std::min(blocks, i64{most_looping_blocks})); }

// These kernels reach about half of the memory's rate.
Verdict bound_by_memory(std::vector<Launch> launches, Work work, const Request& request) {
  const double time = launch_us * static_cast<double>(launches.size()) + 2 * work.bytes / request.gpu->bytes_per_us;
  return std::vector{Schedule{.launches = std::move(launches), .estimate_us = time, .fast = true}};
}

}  // namespace

Verdict plan_general(const Pyramid& problem, const Request& request) {
  constexpr int side = 32;
  const PyramidGeometry geometry = geometry_of(problem);
  const Extents& extents = geometry.extents;
  const int results = problem.backward ? extents.pixels : geometry.levels.positions;
  const View& read = problem.backward ? problem.output : problem.input;
  const View& written = problem.backward ? problem.input : problem.output;
  const Launch launch{
      .kernel = {.file = "ops/lookup/pyramid.cu",
                 .entry = "pool_levels",
                 .constants = {{"Element", problem.input.dtype},
                               {"STEREO", problem.stereo},
                               {"BACKWARD", problem.backward},
                               {"READS_CHANNELS", has_channels_innermost(read)},
                               {"WRITES_CHANNELS", has_channels_innermost(written)}}},
      .blocks = looping_grid(i64{ceil_div(results, side)} * ceil_div(extents.channels, side) * extents.images),
      .threads = block_threads,
      .shared_bytes = side * (side + 1) * std::max(size_of(problem.input.dtype), 4),
      .parameters = bytes_of(geometry),
      .pointers = {image_slot, levels_slot}};
  return bound_by_memory({launch}, work_of(problem), request);
}

Verdict plan_general(const VolumeLookup& problem, const Request& request) {
  const VolumeGeometry geometry = geometry_of(problem);
  const Extents& extents = geometry.extents;
  std::vector<Launch> launches;
  const auto add = [&](std::string_view entry, i64 layers, int lanes, std::vector<Slot> pointers) {
    const i64 threads = extents.images * extents.pixels * layers * lanes;
    launches.push_back({.kernel = {.file = "ops/lookup/volume.cu",
                                   .entry = entry,
                                   .constants = {{"Element", problem.volume.dtype},
                                                 {"Coordinate", problem.coords.dtype},
                                                 {"RADIUS", static_cast<int>(problem.radius)},
                                                 {"STEREO", true},
                                                 {"LANES", lanes}}},
                        .blocks = looping_grid(ceil_div(threads, block_threads)),
                        .threads = block_threads,
                        .parameters = bytes_of(geometry),
                        .pointers = std::move(pointers)});
  };
  if (samples(problem)) {
    add("sample_volume", i64{geometry.levels} * extents.channels, 1,
        {volume::volume_slot, volume::coords_slot, volume::output_slot});
  }
  if (problem.volume_gradient && geometry.depth > 0) {
    add("volume_gradient", extents.channels, std::abs(geometry.gradient_step) == 1 ? 16 : 1,
        {volume::volume_gradient_slot, volume::coords_slot, volume::output_slot});
  }
  if (problem.coords_gradient) {
    add("volume_slopes", 1, 1,
        {volume::volume_slot, volume::coords_slot, volume::output_slot, volume::coords_gradient_slot});
  }
  return bound_by_memory(std::move(launches), work_of(problem), request);
}

}  // namespace chanwise::lookup
