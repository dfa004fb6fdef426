#include "runtime/hip/matrix_probe.h"

#include <algorithm>
#include <string>

#include "runtime/driver_call.h"
#include "runtime/log.h"
#include "runtime/matrix_cores.h"
#include "runtime/rtc.h"

namespace chanwise::hip {

Launch matrix_probe(const Gpu& gpu) {
  Launch launch{.kernel = {.file = "runtime/hip/matrix_probe.cu",
                           .entry = "matrix_probe",
                           .constants = {{"WITH_FLOAT16", multiplies_matrices_of(DType::float16, gpu)}}},
                .blocks = 1,
                .threads = std::tuple_size_v<ProbeVerdicts>,
                .shared_bytes = 2048,
                .parameters = {std::byte{0}},
                .pointers = {0}};
  add_twin_lanes(launch.kernel);
  return launch;
}

Gpu probed(Gpu gpu, const std::function<void(const Launch&, ProbeVerdicts&)>& run) {
  if (!has_matrix_cores(gpu)) return gpu;
  const std::string outcome = "the matrix cores of " + gpu.target() + " are not used, and 'direct' runs instead: ";
  try {
    ProbeVerdicts verdicts{};
    run(matrix_probe(gpu), verdicts);
    if (std::ranges::count(verdicts, 1U) == std::ssize(verdicts)) return gpu;
    warn_once(outcome + "a test of them disagreed with ordinary arithmetic. Please report this.");
  } catch (const OutOfDeviceMemory&) {
    throw;
  } catch (const CannotCompile& obstacle) {
    log(outcome + obstacle.what());
  } catch (const DeviceError& obstacle) {
    warn_once(outcome + "a test of them could not run: " + obstacle.what());
  }
  gpu.avoids_matrix_cores = true;
  return gpu;
}

}  // namespace chanwise::hip
