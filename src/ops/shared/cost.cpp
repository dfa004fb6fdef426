#include "ops/shared/cost.h"

#include <algorithm>
#include <cmath>

#include "device/arithmetic.h"

namespace chanwise {
namespace {

// The largest of some limits, and a little more where others come close.
template <class... Limits>
double soft_max(Limits... limits) {
  return std::sqrt(((limits * limits) + ...));
}

// On a multiprocessor that has enough warps to keep it busy: its tensor cores, its caches or its four schedulers.
double cycles(const Demand& demand, const Gpu& gpu) {
  const CostWeights weights(gpu);
  return soft_max(product_cycles(gpu) * demand.matrix_products,
                  weights["grid.shared_pass"] * demand.shared_passes + weights["grid.line"] * demand.lines +
                      weights["grid.sector"] * demand.sectors,
                  demand.instructions / 4);
}

// For a block that has a multiprocessor to itself, and so waits for its own results.
double cycles_alone(const Grid& grid, const Gpu& gpu) {
  const CostWeights weights(gpu);
  const double round_trip = weights["grid.round_trip"];
  const Demand& copying = grid.copying;
  const Demand& computing = grid.computing;
  const double transfer = grid.stages_bytes ? grid.bytes / grid.blocks / weights["grid.bytes_per_cycle"] : 0;
  return round_trip * (1 + copying.round_trips) +
         soft_max(cycles(copying, gpu), weights["grid.copy_latency"] * copying.instructions / (grid.threads / 32.0),
                  transfer) +
         soft_max(cycles(computing, gpu), round_trip * computing.round_trips,
                  (weights["grid.product_latency"] * computing.matrix_products +
                   weights["grid.instruction_latency"] * computing.instructions) /
                      grid.busy_warps);
}

}  // namespace

Demand& Demand::operator+=(const Demand& other) {
  matrix_products += other.matrix_products;
  shared_passes += other.shared_passes;
  instructions += other.instructions;
  lines += other.lines;
  sectors += other.sectors;
  round_trips += other.round_trips;
  return *this;
}

Demand Demand::operator*(double times) const {
  return {matrix_products * times, shared_passes * times, instructions * times,
          lines * times,           sectors * times,       round_trips * times};
}

// That of sm_90 is measured, and the others are the makers' nominal rates.
double product_cycles(const Gpu& gpu) {
  return gpu.architecture == 80 ? 2 : gpu.architecture / 10 == 9 || gpu.architecture / 10 == 10 ? 1.8 : 4;
}

int resident_threads(int registers) {
  constexpr int schedulers = 4;
  constexpr int scheduler_registers = 16384;
  constexpr int scheduler_warps = 16;
  return schedulers * 32 * std::min(scheduler_registers / (32 * round_up(registers, 8)), scheduler_warps);
}

int resident_blocks(const Grid& grid, const Gpu& gpu) {
  constexpr int most_blocks = 32;
  const int reserved_shared_bytes = gpu.shared_bytes_per_multiprocessor - gpu.shared_bytes_per_block;
  return std::min({std::min(grid.resident_threads, gpu.threads_per_multiprocessor) / grid.threads, most_blocks,
                   gpu.shared_bytes_per_multiprocessor / std::max(grid.shared_bytes + reserved_shared_bytes, 1)});
}

double issue_us(double instructions, const Gpu& gpu) {
  const double lanes_per_cycle = gpu.architecture > 80 ? 128 : 64;
  return 4 + instructions / (lanes_per_cycle * gpu.multiprocessors * gpu.cycles_per_us);
}

double estimate_us(const Grid& grid, const Gpu& gpu) {
  const CostWeights weights(gpu);
  const double blocks = std::ceil(grid.blocks / gpu.multiprocessors);
  const double waves = std::max(blocks / resident_blocks(grid, gpu), 1.0);
  Demand all = grid.copying;
  all += grid.computing;
  const double memory = grid.bytes / gpu.bytes_per_us * gpu.cycles_per_us;
  const double busy =
      soft_max(blocks * cycles(all, gpu), memory, weights["grid.exposed"] * cycles_alone(grid, gpu) * std::ceil(waves));
  // Blocks of later waves start at different times, so the card drains as the last ones finish.
  const double draining = waves > 1 ? weights["grid.draining"] * busy / waves : 0;
  return launch_us + (busy + draining) / gpu.cycles_per_us;
}

}  // namespace chanwise
