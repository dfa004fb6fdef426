#include "ops/cost.h"

#include <algorithm>
#include <cmath>

#include "device/arithmetic.h"

namespace chanwise {
namespace {

double soft_max(double a, double b) { return std::sqrt(a * a + b * b); }

double cycles(const Demand& demand) {
  return soft_max(
      soft_max(1.5 * demand.matrix_products, 0.6 * demand.shared_passes + 1.4 * demand.lines + demand.partial_sectors),
      demand.instructions / 4);
}

}  // namespace

Demand& Demand::operator+=(const Demand& other) {
  matrix_products += other.matrix_products;
  shared_passes += other.shared_passes;
  instructions += other.instructions;
  lines += other.lines;
  partial_sectors += other.partial_sectors;
  round_trips += other.round_trips;
  return *this;
}

Demand Demand::operator*(double times) const {
  return {matrix_products * times, shared_passes * times,   instructions * times,
          lines * times,           partial_sectors * times, round_trips * times};
}

int resident_threads(int registers) {
  constexpr int schedulers = 4;
  constexpr int scheduler_registers = 16384;
  constexpr int scheduler_warps = 16;
  return schedulers * 32 * std::min(scheduler_registers / (32 * round_up(registers, 8)), scheduler_warps);
}

int resident_blocks(const Grid& grid, const Gpu& gpu) {
  constexpr int most_blocks = 32;
  constexpr int reserved_shared_bytes = 1024;
  return std::min({grid.resident_threads / grid.threads, most_blocks,
                   gpu.shared_bytes_per_multiprocessor / (grid.shared_bytes + reserved_shared_bytes)});
}

double issue_us(double instructions, const Gpu& gpu) {
  constexpr double lanes_per_cycle = 128;
  return 4 + instructions / (lanes_per_cycle * gpu.multiprocessors * gpu.cycles_per_us);
}

double estimate_us(const Grid& grid, const Gpu& gpu) {
  constexpr int reserved_shared_bytes = 1024;
  const double blocks = std::ceil(grid.blocks / gpu.multiprocessors);
  const double resident = std::min<double>(
      blocks, std::min(grid.resident_threads / grid.threads,
                       gpu.shared_bytes_per_multiprocessor / (grid.shared_bytes + reserved_shared_bytes)));
  Demand all = grid.copying;
  all += grid.computing;
  const double memory = grid.bytes / gpu.bytes_per_us * gpu.cycles_per_us;
  const double throughput = soft_max(blocks * cycles(all), memory);
  const double warps = grid.threads / 32.0;
  const double alone =
      1500 + 1200 * all.round_trips + soft_max(cycles(grid.copying), 4 * grid.copying.instructions / warps) +
      soft_max(cycles(grid.computing),
               (7 * grid.computing.matrix_products + 2 * grid.computing.instructions) / grid.busy_warps);
  return 3 + (0.3 * alone + soft_max(throughput, 0.8 * alone * std::ceil(blocks / resident))) / gpu.cycles_per_us;
}

}  // namespace chanwise
