// A libcuda.so.1 with one card, on which kernels can be loaded but nothing runs. The card is an H100 PCIe: it has the
// architecture of `--card h100`, and other numbers.
#include <cstring>
#include <string_view>

namespace {

constexpr int success = 0;
constexpr int invalid_image = 200;
constexpr int not_supported = 801;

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
  } known[] = {{13, 1'755'000}, {16, 114}, {36, 1'593'000}, {37, 5120},
               {39, 2048},      {75, 9},   {81, 228 << 10}, {97, 227 << 10}};
  for (const auto& entry : known) {
    if (entry.which == which) return entry.value;
  }
  return 0;
}

}  // namespace

#define RETURNS(result, name) \
  int name() { return result; }

extern "C" {
int cuDriverGetVersion(int* version) { return give(version, 13000); }
int cuDeviceGetCount(int* count) { return give(count, 1); }
int cuDeviceGetAttribute(int* value, int which, int /*device*/) { return give(value, attribute(which)); }
int cuDeviceGetName(char* name, int size, int /*device*/) {
  std::strncpy(name, "Pretend H100", size);
  return success;
}
int cuLibraryLoadData(void** /*library*/, const char* code) {
  return std::string_view(code).starts_with("\177ELF") ? success : invalid_image;
}

// clang-format off
RETURNS(success, cuInit) RETURNS(success, cuDeviceGet) RETURNS(success, cuDevicePrimaryCtxRetain)
RETURNS(success, cuCtxGetCurrent) RETURNS(success, cuCtxPushCurrent_v2) RETURNS(success, cuCtxPopCurrent_v2)
RETURNS(success, cuLibraryGetKernel) RETURNS(success, cuKernelGetFunction) RETURNS(success, cuKernelGetAttribute)
RETURNS(success, cuKernelSetAttribute) RETURNS(success, cuThreadExchangeStreamCaptureMode)

RETURNS(not_supported, cuGetErrorName) RETURNS(not_supported, cuGetErrorString) RETURNS(not_supported, cuLaunchKernel)
RETURNS(not_supported, cuCtxSynchronize) RETURNS(not_supported, cuMemAlloc_v2) RETURNS(not_supported, cuMemFree_v2)
RETURNS(not_supported, cuMemcpyHtoD_v2) RETURNS(not_supported, cuMemcpyDtoH_v2)
RETURNS(not_supported, cuMemcpyDtoDAsync_v2) RETURNS(not_supported, cuPointerGetAttribute)
RETURNS(not_supported, cuStreamCreate) RETURNS(not_supported, cuStreamDestroy_v2)
RETURNS(not_supported, cuStreamSynchronize) RETURNS(not_supported, cuEventCreate)
RETURNS(not_supported, cuEventDestroy_v2) RETURNS(not_supported, cuEventRecord)
RETURNS(not_supported, cuEventElapsedTime) RETURNS(not_supported, cuStreamBeginCapture_v2)
RETURNS(not_supported, cuStreamEndCapture) RETURNS(not_supported, cuGraphDestroy)
RETURNS(not_supported, cuGraphInstantiateWithFlags) RETURNS(not_supported, cuGraphExecDestroy)
RETURNS(not_supported, cuGraphLaunch)
// clang-format on
}
