#include "runtime/matrix_cores.h"

#include <algorithm>

#include "device/amd/twins.h"

namespace chanwise {
namespace {

constexpr Constant twin_lanes{"twin_lanes", true};

}  // namespace

bool has_matrix_cores(const Gpu& gpu) {
  return !gpu.avoids_matrix_cores && (gpu.amd_architecture == "gfx90a" || gpu.amd_architecture == "gfx942");
}

bool multiplies_matrices_of(DType dtype, const Gpu& gpu) {
  if (!gpu.is_amd()) return gpu.has_tensor_cores_for(dtype);
  // Those of gfx90a take subnormal numbers for zeros. In float16 that is all below 6e-5, and so many a gradient.
  return has_matrix_cores(gpu) && (dtype != DType::float16 || gpu.amd_architecture != "gfx90a");
}

Gpu for_matrix_kernels(const Gpu& gpu) {
  Gpu seen = gpu;
  if (!gpu.is_amd()) return seen;
  // Each thread takes two lanes' places, and two lanes' time.
  seen.threads_per_multiprocessor /= 2;
  seen.cycles_per_us /= 2;
  return seen;
}

int matrix_warps(int wanted, const Gpu& gpu) {
  return gpu.is_amd() ? std::min(wanted, most_twinned_threads / 32) : wanted;
}

void add_twin_lanes(Kernel& kernel) { kernel.add({twin_lanes}); }

bool has_twin_lanes(const Kernel& kernel) {
  return std::ranges::find(kernel.constants, twin_lanes) != kernel.constants.end();
}

std::string twin_lanes_macro(const Kernel& kernel) {
  return has_twin_lanes(kernel) ? "#define CHANWISE_TWIN_LANES\n" : "";
}

}  // namespace chanwise
