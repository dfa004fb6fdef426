// Plans one layer for a GPU, and runs it on this program's own device memory and stream.
#include <chanwise/plan.h>
#include <cuda.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

void check(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA failed with error " + std::to_string(result));
}

// It lasts until the program ends.
CUdeviceptr allocate(std::size_t bytes) {
  CUdeviceptr address = 0;
  if (bytes > 0) check(cuMemAlloc(&address, bytes));
  return address;
}

void* pointer(CUdeviceptr address) { return std::bit_cast<void*>(address); }

}  // namespace

int main() try {
  // The same line names this problem to `chanwise precompile`.
  const chanwise::Plan plan(chanwise::parse_problem("depthwise input=1x32x68x68 filter=13x13"),
                            chanwise::Device::cuda(0));

  // Kernels run in the card's primary context, which is also that of the CUDA runtime.
  CUdevice device = 0;
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  check(cuDeviceGet(&device, 0));
  check(cuDevicePrimaryCtxRetain(&context, device));
  check(cuCtxSetCurrent(context));
  check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));

  constexpr std::size_t inputs = 32 * 68 * 68;
  constexpr std::size_t taps = 32 * 13 * 13;
  std::vector<float> result(32 * 56 * 56);
  const CUdeviceptr x = allocate(inputs * sizeof(float));
  const CUdeviceptr w = allocate(taps * sizeof(float));
  const CUdeviceptr y = allocate(result.size() * sizeof(float));
  const CUdeviceptr workspace = allocate(plan.workspace_bytes());
  check(cuMemsetD32Async(w, std::bit_cast<unsigned>(1.0F), taps, stream));

  bool right = true;
  for (const float frame : {1.0F, 2.0F, 3.0F}) {
    check(cuMemsetD32Async(x, std::bit_cast<unsigned>(frame), inputs, stream));
    plan.run({pointer(x), pointer(w), pointer(y)}, pointer(workspace), stream);
    check(cuMemcpyDtoHAsync(result.data(), y, result.size() * sizeof(float), stream));
    check(cuStreamSynchronize(stream));
    right = right && std::ranges::count(result, 13 * 13 * frame) == std::ssize(result);
  }
  std::cout << plan.algorithm() << ": " << (right ? "right\n" : "WRONG\n");
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
