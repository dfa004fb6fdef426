#include "emulator/emulator.h"

#include <algorithm>
#include <atomic>
#include <future>
#include <string>
#include <thread>
#include <vector>

#include "emulator/block.h"
#include "emulator/compiler.h"
#include "runtime/matrix_cores.h"
#include "runtime/tensor_maps.h"

namespace chanwise::emulator {
namespace {

void check_launch(const Launch& launch, const Entry& entry, Target target) {
  const int max_shared_bytes = (target == Target::nvidia ? 227 : 64) << 10;  // sm_90's is the most of any card
  const auto require = [&](const char* what, i64 given, i64 least, i64 most) {
    if (given >= least && given <= most) return;
    const std::string range = std::to_string(least) + (least == most ? "" : " to " + std::to_string(most));
    throw Fault(std::string(launch.kernel.entry) + ": invalid launch: " + std::to_string(given) + " " + what +
                ", where the kernel takes " + range);
  };
  require("blocks", launch.blocks, 1, 0x7fffffff);
  require("threads", launch.threads, 1, std::min(entry.max_threads, max_block_threads));
  if (has_twin_lanes(launch.kernel)) {
    if (target != Target::amd_wave64) throw Fault("invalid launch: twin lanes need wavefronts of 64");
    require("threads", launch.threads, 1, most_twinned_threads);
  }
  require("bytes of shared memory", launch.shared_bytes, 0, max_shared_bytes);
  require("bytes of parameters", std::ssize(launch.parameters), entry.parameter_bytes, entry.parameter_bytes);
  require("pointers", std::ssize(launch.pointers), entry.pointer_count, entry.pointer_count);
}

/// What the driver would refuse, and swizzles that the emulator does not know.
void check_map(const TensorMap& map, const void* address) {
  const auto line_bytes = static_cast<int>(map.box[0]) * map.element_bytes;
  bool valid = reinterpret_cast<std::uintptr_t>(address) % TensorMap::grain == 0 && line_bytes % TensorMap::grain == 0;
  valid &=
      map.swizzle == 0 || (map.swizzle == line_bytes && (line_bytes == 32 || line_bytes == 64 || line_bytes == 128));
  for (int axis = 0; axis < TensorMap::axes; ++axis) {
    const i64 stride = axis == 0 ? 0 : map.stride_bytes[axis];
    valid &= map.size[axis] > 0 && map.box[axis] > 0 && map.box[axis] <= TensorMap::most_box;
    valid &= stride >= 0 && stride < i64{1} << 40 && stride % TensorMap::grain == 0;
  }
  if (!valid) throw Fault("invalid launch: the copy engine cannot take a tensor map");
}

}  // namespace

void run(const Launch& launch, const Operands& operands, void* workspace, std::span<const Buffer> buffers,
         Target target) {
  const Entry& entry = load(launch.kernel, target != Target::nvidia);
  check_launch(launch, entry, target);
  std::vector<void*> pointers;
  for (std::size_t i = 0; i < launch.pointers.size(); ++i) pointers.push_back(launch.address(i, operands, workspace));

  ParameterSpace parameters{};
  std::ranges::copy(launch.parameters, parameters.bytes);
  std::vector<void*> mapped(pointers.size());
  for (int index = 0; index < tensor_map_count(launch.kernel); ++index) {
    const TensorMap map = tensor_map_of(launch, index);
    check_map(map, pointers.at(map.pointer));
    mapped[map.pointer] = pointers[map.pointer];
  }

  Block block(launch, buffers, mapped, target == Target::amd_wave64 ? 64 : 32,
              [&] { entry.call(parameters.bytes, pointers.data()); });
  for (u32 index = 0; index < launch.blocks; ++index) block.run(index);
}

void precompile(std::span<const Kernel> kernels) {
  std::atomic<std::size_t> next = 0;
  std::vector<std::future<void>> workers(std::max(std::thread::hardware_concurrency(), 1U));
  for (auto& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (auto at = next++; at < kernels.size(); at = next++) {
        // A repeat would only make this worker wait for the one that compiles it.
        const auto earlier = kernels.first(at);
        if (std::ranges::find(earlier, kernels[at]) == earlier.end()) load(kernels[at]);
      }
    });
  }
  for (auto& worker : workers) worker.get();
}

}  // namespace chanwise::emulator
