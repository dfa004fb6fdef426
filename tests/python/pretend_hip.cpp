// A libamdhip64.so with two cards, whose memory is the host's. Kernels load, and a launch is printed instead of run.
// The test of the matrix cores passes, unless PRETEND_WRONG_PRODUCTS is set.
// It is built against HIP's own header, which it also holds chanwise's declarations against.
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "declarations/agree.h"
#include "runtime/hip/api.h"

namespace declarations {

using namespace chanwise::hip;

// The header overloads this one for C++.
constexpr hipError_t (&hipMallocAsync)(void**, std::size_t, hipStream_t) = ::hipMallocAsync;

#define CHECK_CALL(NAME, SYMBOL, ...) \
  static_assert(agree<Result(__VA_ARGS__), std::remove_reference_t<decltype(SYMBOL)>>);
#define CHECK_CONSTANT(NAME, THEIRS, VALUE) static_assert((NAME) == (THEIRS));
CHANWISE_HIP_CALLS(CHECK_CALL)
CHANWISE_HIP_CONSTANTS(CHECK_CONSTANT)
static_assert(agree<GetVersion, decltype(hipRuntimeGetVersion)> && agree<GetErrorName, decltype(hipGetErrorName)>);
static_assert(sizeof(Properties) == sizeof(hipDeviceProp_t) && alignof(Properties) == alignof(hipDeviceProp_t));
static_assert(offsetof(Properties, name) == offsetof(hipDeviceProp_t, name));
static_assert(offsetof(Properties, architecture) == offsetof(hipDeviceProp_t, gcnArchName));

}  // namespace declarations

struct ihipModule_t {
  int device;
  std::string_view code;
};
struct ihipModuleSymbol_t {
  int device;
  std::string name;
};
struct ihipStream_t {
  bool is_capturing = false;
  float captured_ms = 0;
  float now_ms = 0;
};
struct ihipGraph {
  float ms;
};
struct hipGraphExec {
  float ms;
};
struct ihipEvent_t {
  float at_ms = 0;
};

namespace {

constexpr std::array<std::string_view, 2> architectures{"gfx90a", "gfx1100"};
constexpr float operation_ms = 0.25F;

thread_local int current = 0;
thread_local hipStreamCaptureMode capture_mode = hipStreamCaptureModeGlobal;
thread_local int open_captures = 0;
std::map<const void*, int> owners;  // of allocations, by their ends

template <class Value>
hipError_t give(Value* result, std::type_identity_t<Value> value) {
  *result = value;
  return hipSuccess;
}

template <class Object>
hipError_t destroy(Object* object) {
  delete object;
  return hipSuccess;
}

hipError_t copy(void* to, const void* from, std::size_t bytes) {
  std::memcpy(to, from, bytes);
  return hipSuccess;
}

void enqueue(hipStream_t stream) {
  if (open_captures > 0 && stream->is_capturing) stream->captured_ms += operation_ms;
}

// An ELF file ends with its section headers.
std::string_view elf_file(const char* start) {
  std::size_t headers = 0;
  std::memcpy(&headers, start + 40, sizeof headers);
  return {start, headers};
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

hipError_t hipRuntimeGetVersion(int* version) { return give(version, HIP_VERSION); }
const char* hipGetErrorName(hipError_t error) { return error == hipErrorOutOfMemory ? "hipErrorOutOfMemory" : "other"; }
hipError_t hipGetDeviceCount(int* count) { return give(count, architectures.size()); }
hipError_t hipGetDevice(int* device) { return give(device, current); }
hipError_t hipSetDevice(int device) { return give(&current, device); }

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  *properties = {.name = "Pretend AMD"};
  std::snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s",
                device == 0 ? "gfx90a:sramecc+:xnack-" : "gfx1100");
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t which, int /*device*/) {
  const std::map<hipDeviceAttribute_t, int> known{
      {hipDeviceAttributeClockRate, 1'700'000},           {hipDeviceAttributeMemoryClockRate, 1'600'000},
      {hipDeviceAttributeMemoryBusWidth, 4096},           {hipDeviceAttributeMultiprocessorCount, 104},
      {hipDeviceAttributeMaxSharedMemoryPerBlock, 65536}, {hipDeviceAttributeMaxThreadsPerMultiProcessor, 2048},
      {hipDeviceAttributeMemoryPoolsSupported, 1}};
  return known.contains(which) ? give(value, known.at(which)) : hipErrorInvalidValue;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  if (open_captures > 0 && capture_mode != hipStreamCaptureModeRelaxed) return hipErrorStreamCaptureUnsupported;
  if (std::memcmp(image, "\177ELF", 4) != 0) return hipErrorInvalidImage;
  const std::string_view code = elf_file(static_cast<const char*>(image));
  if (code.find(architectures.at(current)) == std::string_view::npos) return hipErrorNoBinaryForGpu;
  return give(module, new ihipModule_t{current, code});
}

hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  if (module->code.find(name + std::string(".kd")) == std::string_view::npos) return hipErrorNotFound;
  return give(function, new ihipModuleSymbol_t{module->device, name});
}

hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned blocks, unsigned grid_y, unsigned grid_z,
                                 unsigned threads, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                 hipStream_t stream, void** arguments, void** extra) {
  if (function->device != current) return hipErrorInvalidDevice;
  if (blocks == 0 || threads > 1024 || grid_y * grid_z * block_y * block_z != 1 || shared_bytes > 65536 || extra) {
    return hipErrorInvalidValue;
  }
  if (function->name == "matrix_probe") {
    const bool passes = threads == 64 && std::getenv("PRETEND_WRONG_PRODUCTS") == nullptr;
    std::fill_n(*static_cast<unsigned**>(arguments[1]), 32, passes ? 1 : 0);
    return hipSuccess;
  }
  std::fprintf(stderr, "launch %s card=%d stream=%p first=%p\n", function->name.c_str(), current,
               static_cast<void*>(stream), *static_cast<void**>(arguments[1]));
  enqueue(stream);
  return hipSuccess;
}

hipError_t hipMalloc(void** address, std::size_t bytes) {
  if (bytes > std::size_t{1} << 36) return hipErrorOutOfMemory;
  *address = std::aligned_alloc(256, (bytes + 255) / 256 * 256);
  owners[static_cast<char*>(*address) + bytes] = current;
  return hipSuccess;
}
hipError_t hipFree(void* address) {
  owners.erase(owners.upper_bound(address));
  std::free(address);
  return hipSuccess;
}
hipError_t hipPointerGetAttribute(void* value, hipPointer_attribute which, hipDeviceptr_t address) {
  if (which != HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return hipErrorInvalidValue;
  return give(static_cast<int*>(value), owners.upper_bound(address)->second);
}
hipError_t hipMallocAsync(void** address, std::size_t bytes, hipStream_t stream) {
  return stream == hipStreamPerThread ? hipMalloc(address, bytes) : hipErrorInvalidHandle;
}
hipError_t hipFreeAsync(void* address, hipStream_t /*stream*/) { return hipFree(address); }
hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t to, const void* from, std::size_t bytes, hipStream_t /*stream*/) {
  return copy(to, from, bytes);
}
hipError_t hipMemcpyDtoHAsync(void* to, hipDeviceptr_t from, std::size_t bytes, hipStream_t /*stream*/) {
  return copy(to, from, bytes);
}
hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t to, hipDeviceptr_t from, std::size_t bytes, hipStream_t stream) {
  if (owners.upper_bound(to)->second != current) return hipErrorInvalidDevice;
  enqueue(stream);
  return copy(to, from, bytes);
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned /*flags*/) { return give(stream, new ihipStream_t); }
hipError_t hipStreamDestroy(hipStream_t stream) { return destroy(stream); }
hipError_t hipStreamSynchronize(hipStream_t /*stream*/) { return hipSuccess; }

hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned /*flags*/) { return give(event, new ihipEvent_t); }
hipError_t hipEventDestroy(hipEvent_t event) { return destroy(event); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { return give(&event->at_ms, stream->now_ms); }
hipError_t hipEventElapsedTime(float* ms, hipEvent_t start, hipEvent_t stop) {
  return give(ms, stop->at_ms - start->at_ms);
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return hipSuccess;
}
hipError_t hipStreamIsCapturing(hipStream_t /*stream*/, hipStreamCaptureStatus* /*status*/) {
  return hipErrorNotSupported;
}
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode /*mode*/) {
  ++open_captures;
  return give(&stream->is_capturing, true);
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  --open_captures;
  stream->is_capturing = false;
  return give(graph, new ihipGraph{std::exchange(stream->captured_ms, 0)});
}
hipError_t hipGraphDestroy(hipGraph_t graph) { return destroy(graph); }
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* instance, hipGraph_t graph, unsigned long long /*flags*/) {
  return give(instance, new hipGraphExec{graph->ms});
}
hipError_t hipGraphExecDestroy(hipGraphExec_t instance) { return destroy(instance); }
hipError_t hipGraphLaunch(hipGraphExec_t instance, hipStream_t stream) {
  return give(&stream->now_ms, stream->now_ms + instance->ms);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
