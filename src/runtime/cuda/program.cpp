// Loads kernels onto a card and launches them.
#include <array>
#include <stdexcept>
#include <string>
#include <tuple>
#include <utility>

#include "runtime/cuda/compiler.h"
#include "runtime/cuda/context.h"
#include "runtime/cuda/runtime.h"
#include "runtime/once_map.h"
#include "runtime/sources.h"

namespace chanwise::cuda {
namespace {

/// Every operand and the workspace, even if some are passed twice.
constexpr std::size_t max_pointers = 2 * std::tuple_size_v<Operands>;

/// While any thread captures a CUDA graph, the driver refuses calls that a replay might miss, such as allocations, and
/// spoils the capture. Loading a kernel needs no replay, so this lifts the ban for one thread and one scope.
class OutsideCapture {
 public:
  OutsideCapture() { driver_.swap_capture_mode(&mode_); }
  ~OutsideCapture() { driver_.swap_capture_mode.ignoring_failure(&mode_); }

  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  const Driver& driver_ = driver();
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

std::string identity(const Kernel& kernel) { return std::string(kernel.entry) + '\n' + translation_unit(kernel); }

/// One handle serves all cards of an architecture. It is never unloaded, as a CUDA graph may outlive every plan.
CUkernel load_for_architecture(const Kernel& kernel, int architecture) {
  static OnceMap<std::pair<int, std::string>, CUkernel> kernels;
  return kernels.get({architecture, identity(kernel)}, [&] {
    const std::string cubin = cached_cubin(kernel, architecture);
    CUlibrary library = nullptr;
    driver().load_library(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);  // copies the cubin
    CUkernel handle = nullptr;
    driver().get_kernel(&handle, library, std::string(kernel.entry).c_str());
    return handle;
  });
}

/// The card's context must be current.
CUkernel load_for_device(const Kernel& kernel, int device) {
  static OnceMap<std::pair<int, std::string>, CUkernel> kernels;
  return kernels.get({device, identity(kernel)}, [&] {
    const Gpu& gpu = describe(device);
    CUkernel handle = load_for_architecture(kernel, gpu.architecture);

    // Plans that need different amounts of shared memory share the kernel, so allow the most, once.
    int static_bytes = 0;
    driver().get_kernel_attribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle, device_handle(device));
    driver().set_kernel_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  gpu.shared_bytes_per_block - static_bytes, handle, device_handle(device));

    // The driver is lazy, and without this would copy the code to the card during the first launch.
    CUfunction resident = nullptr;
    driver().get_function(&resident, handle);
    return handle;
  });
}

}  // namespace

struct Program::Loaded {
  struct Step {
    CUkernel kernel;
    Launch launch;
  };

  CUcontext context = nullptr;
  std::vector<Step> steps;
};

Program::Program(int device, std::vector<Launch> launches) {
  Loaded loaded{.context = primary_context(device)};
  const ContextScope context(loaded.context);
  const OutsideCapture outside_capture;
  for (Launch& launch : launches) {
    if (launch.blocks == 0) continue;  // The driver rejects an empty grid.
    if (launch.pointers.size() > max_pointers) throw std::logic_error("a launch has too many pointer arguments");
    CUkernel kernel = load_for_device(launch.kernel, device);
    loaded.steps.push_back({.kernel = kernel, .launch = std::move(launch)});
  }
  loaded_ = std::make_shared<const Loaded>(std::move(loaded));
}

void Program::run(const Operands& operands, void* workspace, void* stream) const {
  const ContextScope context(loaded_->context);
  for (const auto& [kernel, launch] : loaded_->steps) {
    // The driver takes the address of each argument, and only reads through it.
    std::array<const void*, 1 + max_pointers> arguments{launch.parameters.data()};
    std::array<void*, max_pointers> pointers;
    for (std::size_t index = 0; index < launch.pointers.size(); ++index) {
      pointers[index] = launch.address(index, operands, workspace);
      arguments[1 + index] = static_cast<const void*>(&pointers[index]);
    }
    // cuLaunchKernel takes a CUkernel through this cast, and finds its function in the stream's context.
    driver().launch_kernel(reinterpret_cast<CUfunction>(kernel), launch.blocks, 1, 1, launch.threads, 1, 1,
                           launch.shared_bytes, static_cast<CUstream>(stream), const_cast<void**>(arguments.data()),
                           nullptr);
  }
}

}  // namespace chanwise::cuda
