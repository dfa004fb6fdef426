// Loads kernels onto a card.
#include <string>
#include <utility>

#include "runtime/cuda/platform.h"
#include "runtime/gpu/compiler.h"
#include "runtime/once_map.h"
#include "runtime/sources.h"

namespace chanwise::cuda {
namespace {

/// One handle serves all cards of an architecture. It is never unloaded, as a CUDA graph may outlive every plan.
CUkernel load_for_architecture(const Kernel& kernel, const Gpu& gpu) {
  static auto& kernels = *new OnceMap<std::pair<int, std::string>, CUkernel>;
  return kernels.get({gpu.architecture, identity(kernel)}, [&] {
    const std::string& cubin = gpu::code_of(kernel, gpu);
    CUlibrary library = nullptr;
    driver().load_library(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
    CUkernel handle = nullptr;
    driver().get_kernel(&handle, library, std::string(kernel.entry).c_str());
    return handle;
  });
}

/// The card's context must be current.
CUkernel load_for_device(const Kernel& kernel, int device) {
  static auto& kernels = *new OnceMap<std::pair<int, std::string>, CUkernel>;
  return kernels.get({device, identity(kernel)}, [&] {
    const Gpu& gpu = Platform::describe(device);
    CUkernel handle = load_for_architecture(kernel, gpu);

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

// cuLaunchKernel takes a CUkernel through this cast, and finds its function in the stream's context.
CUfunction Platform::load(const Launch& launch, int device) {
  return reinterpret_cast<CUfunction>(load_for_device(launch.kernel, device));
}

}  // namespace chanwise::cuda
