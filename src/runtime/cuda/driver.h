// The functions of the CUDA driver that chanwise calls.
#pragma once

#include <cuda.h>

#include <optional>

#include "runtime/driver_call.h"

namespace chanwise::cuda {

/// Throws a DeviceError that names the call, the error and, if we know one, the remedy.
[[noreturn]] void fail(const char* call, CUresult result);

template <class Signature>
using DriverCall = CheckedCall<Signature, fail>;

/// Symbols are spelled out with their versions, all of which CUDA 12.0 has. The macros of cuda.h would pick the newest
/// ones, and tie the library to drivers as new as the header it was built with.
struct Driver {
  const SharedLibrary& library;

  DriverCall<decltype(cuInit)> init{library, "cuInit"};

  DriverCall<decltype(cuDeviceGetCount)> count_devices{library, "cuDeviceGetCount"};
  DriverCall<decltype(cuDeviceGet)> get_device{library, "cuDeviceGet"};
  DriverCall<decltype(cuDeviceGetName)> get_device_name{library, "cuDeviceGetName"};
  DriverCall<decltype(cuDeviceGetAttribute)> get_device_attribute{library, "cuDeviceGetAttribute"};

  DriverCall<decltype(cuDevicePrimaryCtxRetain)> retain_primary_context{library, "cuDevicePrimaryCtxRetain"};
  DriverCall<decltype(cuDevicePrimaryCtxRelease_v2)> release_primary_context{library, "cuDevicePrimaryCtxRelease_v2"};
  DriverCall<decltype(cuCtxGetDevice)> get_context_device{library, "cuCtxGetDevice"};
  DriverCall<decltype(cuCtxGetId)> get_context_id{library, "cuCtxGetId"};
  DriverCall<decltype(cuCtxGetCurrent)> get_current_context{library, "cuCtxGetCurrent"};
  DriverCall<decltype(cuCtxPushCurrent_v2)> push_context{library, "cuCtxPushCurrent_v2"};
  DriverCall<decltype(cuCtxPopCurrent_v2)> pop_context{library, "cuCtxPopCurrent_v2"};

  DriverCall<decltype(cuLibraryLoadData)> load_library{library, "cuLibraryLoadData"};
  DriverCall<decltype(cuLibraryGetKernel)> get_kernel{library, "cuLibraryGetKernel"};
  DriverCall<decltype(cuKernelGetFunction)> get_function{library, "cuKernelGetFunction"};
  DriverCall<decltype(cuKernelGetAttribute)> get_kernel_attribute{library, "cuKernelGetAttribute"};
  DriverCall<decltype(cuKernelSetAttribute)> set_kernel_attribute{library, "cuKernelSetAttribute"};
  DriverCall<decltype(cuLaunchKernel)> launch_kernel{library, "cuLaunchKernel"};
  DriverCall<decltype(cuTensorMapEncodeTiled)> encode_tensor_map{library, "cuTensorMapEncodeTiled"};

  DriverCall<decltype(cuMemAlloc_v2)> allocate{library, "cuMemAlloc_v2"};
  DriverCall<decltype(cuMemFree_v2)> free{library, "cuMemFree_v2"};
  DriverCall<decltype(cuMemAllocAsync)> allocate_async{library, "cuMemAllocAsync"};
  DriverCall<decltype(cuMemFreeAsync)> free_async{library, "cuMemFreeAsync"};
  DriverCall<decltype(cuMemcpyHtoDAsync_v2)> upload_async{library, "cuMemcpyHtoDAsync_v2"};
  DriverCall<decltype(cuMemcpyDtoHAsync_v2)> download_async{library, "cuMemcpyDtoHAsync_v2"};
  DriverCall<decltype(cuMemcpyDtoDAsync_v2)> copy_async{library, "cuMemcpyDtoDAsync_v2"};
  DriverCall<decltype(cuPointerGetAttribute)> get_pointer_attribute{library, "cuPointerGetAttribute"};

  DriverCall<decltype(cuStreamCreate)> create_stream{library, "cuStreamCreate"};
  DriverCall<decltype(cuStreamDestroy_v2)> destroy_stream{library, "cuStreamDestroy_v2"};
  DriverCall<decltype(cuStreamSynchronize)> wait_for_stream{library, "cuStreamSynchronize"};

  DriverCall<decltype(cuEventCreate)> create_event{library, "cuEventCreate"};
  DriverCall<decltype(cuEventDestroy_v2)> destroy_event{library, "cuEventDestroy_v2"};
  DriverCall<decltype(cuEventRecord)> record_event{library, "cuEventRecord"};
  // Its _v2, which has the same signature, came only with CUDA 12.8.
  DriverCall<decltype(cuEventElapsedTime)> get_elapsed_ms{library, "cuEventElapsedTime"};

  DriverCall<decltype(cuThreadExchangeStreamCaptureMode)> swap_capture_mode{library,
                                                                            "cuThreadExchangeStreamCaptureMode"};
  DriverCall<decltype(cuStreamIsCapturing)> get_capture_status{library, "cuStreamIsCapturing"};
  DriverCall<decltype(cuStreamBeginCapture_v2)> begin_capture{library, "cuStreamBeginCapture_v2"};
  DriverCall<decltype(cuStreamEndCapture)> end_capture{library, "cuStreamEndCapture"};
  DriverCall<decltype(cuGraphDestroy)> destroy_graph{library, "cuGraphDestroy"};
  DriverCall<decltype(cuGraphInstantiateWithFlags)> instantiate_graph{library, "cuGraphInstantiateWithFlags"};
  DriverCall<decltype(cuGraphExecDestroy)> destroy_graph_instance{library, "cuGraphExecDestroy"};
  DriverCall<decltype(cuGraphLaunch)> launch_graph{library, "cuGraphLaunch"};
};

/// The driver, initialised. It is a DeviceError if there is none, if it is too old, or if it finds no card.
const Driver& driver();

/// The newest major version of CUDA that the driver runs, if there is a driver. Does not initialise it.
std::optional<int> driver_major_version();

}  // namespace chanwise::cuda
