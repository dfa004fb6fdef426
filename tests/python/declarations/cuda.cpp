// Succeeds if our declarations of the CUDA driver are those of cuda.h.
#include <cuda.h>

#include "agree.h"
#include "runtime/cuda/api.h"

// The header would rename it to a version that came only with CUDA 12.8, and has the same signature.
#undef cuEventElapsedTime
decltype(cuEventElapsedTime_v2) cuEventElapsedTime;

namespace chanwise::cuda {

#define CHECK_CALL(NAME, SYMBOL, ...) static_assert(agree<CUresult(__VA_ARGS__), decltype(SYMBOL)>);
#define CHECK_CONSTANT(NAME, VALUE) static_assert((NAME) == ::NAME);
CHANWISE_CUDA_CALLS(CHECK_CALL)
CHANWISE_CUDA_CONSTANTS(CHECK_CONSTANT)
static_assert(agree<GetVersion, decltype(cuDriverGetVersion)>);
static_assert(agree<GetErrorText, decltype(cuGetErrorName)> && agree<GetErrorText, decltype(cuGetErrorString)>);
static_assert(sizeof(LaunchAttribute) == sizeof(CUlaunchAttribute) && sizeof(LaunchConfig) == sizeof(CUlaunchConfig));
static_assert(offsetof(LaunchAttribute, value) == offsetof(CUlaunchAttribute, value));
static_assert(offsetof(LaunchConfig, shared_bytes) == offsetof(CUlaunchConfig, sharedMemBytes));
static_assert(offsetof(LaunchConfig, attributes) == offsetof(CUlaunchConfig, attrs));
static_assert(tensor_map_bytes == sizeof(CUtensorMap));

}  // namespace chanwise::cuda

int main() {
  return reinterpret_cast<std::uintptr_t>(CU_STREAM_PER_THREAD) == chanwise::cuda::stream_per_thread ? 0 : 1;
}
