// Loads kernels onto a card, and launches them.
#include <algorithm>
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

// The kernel's own text decides, so that none can be launched early without waiting. Graphs take such launches from
// CUDA 12.3 on.
bool can_start_early(const Kernel& kernel, const Gpu& gpu) {
  int version = 0;
  driver().get_version(&version);
  const std::string_view text = std::ranges::find(embedded_sources(), kernel.file, &SourceFile::path)->text;
  const std::size_t body = text.find("{\n", text.find(' ' + std::string(kernel.entry) + '('));
  return gpu.architecture >= 90 && version >= 12030 && body != std::string_view::npos &&
         text.substr(body).starts_with("{\n  follow_earlier_kernels();");
}

}  // namespace

Platform::Function Platform::load(const Launch& launch, int device) {
  static auto& kernels = *new OnceMap<std::pair<int, std::string>, Function>;
  const Kernel& kernel = launch.kernel;
  return kernels.get({device, identity(kernel)}, [&] {
    const Gpu& gpu = describe(device);
    CUkernel handle = load_for_architecture(kernel, gpu);

    // Plans that need different amounts of shared memory share the kernel, so allow the most, once.
    int static_bytes = 0;
    driver().get_kernel_attribute(&static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle, device_handle(device));
    driver().set_kernel_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                  gpu.shared_bytes_per_block - static_bytes, handle, device_handle(device));

    // The driver is lazy, and without this would copy the code to the card during the first launch.
    CUfunction resident = nullptr;
    driver().get_function(&resident, handle);
    return Function{.handle = handle, .starts_early = can_start_early(kernel, gpu)};
  });
}

void Platform::enqueue(Function function, const Launch& launch, Stream stream, void** arguments) {
  static constexpr LaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value = {1}};
  const LaunchConfig config{.blocks = {launch.blocks, 1, 1},
                            .threads = {static_cast<unsigned>(launch.threads), 1, 1},
                            .shared_bytes = static_cast<unsigned>(launch.shared_bytes),
                            .stream = stream,
                            .attributes = &early,
                            .attribute_count = function.starts_early ? 1U : 0U};
  // The driver takes a CUkernel through this cast, and finds its function in the stream's context.
  driver().launch_kernel(&config, reinterpret_cast<CUfunction>(function.handle), arguments, nullptr);
}

}  // namespace chanwise::cuda
