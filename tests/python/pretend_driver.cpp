// A libcuda.so.1 with one card, on which kernels can be loaded and launched but nothing runs. The card is an H100 PCIe:
// it has the architecture of `--card h100`, and other numbers. Tests read and set the variables of `pretend_state`.
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace {

constexpr int success = 0;
constexpr int out_of_memory = 2;
constexpr int invalid_image = 200;
constexpr int not_supported = 801;

struct State {
  std::atomic<std::int64_t> most_allocations = 1000;
  std::atomic<std::int64_t> allocations = 0;
  std::atomic<std::int64_t> libraries = 0;
  std::atomic<std::int64_t> launches[9] = {};  // by the stream's number
  std::atomic<std::int64_t> early_launches = 0;
};

struct LaunchConfig {
  unsigned sizes[7];
  std::uintptr_t stream;
  const void* attributes;
  unsigned attribute_count;
};

template <class Value>
int give(Value* result, Value value) {
  *result = value;
  return success;
}

// By the values of CUdevice_attribute.
int attribute(int which) {
  constexpr struct {
    int which;
    int value;
  } known[] = {{13, 1'755'000}, {16, 114},       {36, 1'593'000}, {37, 5120}, {39, 2048},
               {75, 9},         {81, 228 << 10}, {97, 227 << 10}, {115, 1}};
  for (const auto& entry : known) {
    if (entry.which == which) return entry.value;
  }
  return 0;
}

}  // namespace

#define RETURNS(result, name) \
  int name() { return result; }

extern "C" {
State pretend_state;

int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuDeviceGetAttribute(int* value, int which, int /*device*/) { return give(value, attribute(which)); }
int cuDeviceGetName(char* name, int size, int /*device*/) {
  std::strncpy(name, "Pretend H100", size);
  return success;
}
int cuLibraryLoadData(void** /*library*/, const char* code) {
  ++pretend_state.libraries;
  const std::string_view image = code;
  const bool is_ptx = image.find("\n.target sm_") != std::string_view::npos;
  return image.starts_with("\177ELF") || is_ptx ? success : invalid_image;
}
int cuMemAllocAsync(std::uint64_t* address, std::size_t /*bytes*/) {
  static std::atomic<std::uint64_t> last = 0;
  if (pretend_state.allocations >= pretend_state.most_allocations) return out_of_memory;
  ++pretend_state.allocations;
  return give(address, ++last << 36);
}
int cuMemFreeAsync(std::uint64_t /*address*/) {
  --pretend_state.allocations;
  return success;
}
int cuLaunchKernelEx(const LaunchConfig* config) {
  ++pretend_state.launches[config->stream];
  pretend_state.early_launches += config->attribute_count;
  return success;
}
int cuEventElapsedTime(float* milliseconds) { return give(milliseconds, 1.0F); }

// clang-format off
RETURNS(success, cuInit) RETURNS(success, cuDeviceGet) RETURNS(success, cuDevicePrimaryCtxRetain)
RETURNS(success, cuCtxGetCurrent) RETURNS(success, cuCtxPushCurrent_v2) RETURNS(success, cuCtxPopCurrent_v2)
RETURNS(success, cuCtxGetDevice) RETURNS(success, cuLibraryGetKernel) RETURNS(success, cuKernelGetFunction)
RETURNS(success, cuKernelGetAttribute) RETURNS(success, cuKernelSetAttribute)
RETURNS(success, cuThreadExchangeStreamCaptureMode) RETURNS(success, cuMemcpyHtoDAsync_v2)
RETURNS(success, cuMemcpyDtoDAsync_v2) RETURNS(success, cuPointerGetAttribute) RETURNS(success, cuStreamCreate)
RETURNS(success, cuStreamDestroy_v2) RETURNS(success, cuStreamSynchronize) RETURNS(success, cuEventCreate)
RETURNS(success, cuEventDestroy_v2) RETURNS(success, cuEventRecord) RETURNS(success, cuStreamBeginCapture_v2)
RETURNS(success, cuStreamEndCapture) RETURNS(success, cuGraphDestroy) RETURNS(success, cuGraphInstantiateWithFlags)
RETURNS(success, cuGraphExecDestroy) RETURNS(success, cuGraphLaunch) RETURNS(success, cuDevicePrimaryCtxRelease_v2)
RETURNS(success, cuCtxGetId) RETURNS(success, cuTensorMapEncodeTiled)

RETURNS(not_supported, cuGetErrorName) RETURNS(not_supported, cuGetErrorString)
RETURNS(not_supported, cuMemcpyDtoHAsync_v2) RETURNS(not_supported, cuMemAlloc_v2) RETURNS(not_supported, cuMemFree_v2)
RETURNS(not_supported, cuStreamIsCapturing)
// clang-format on
}
