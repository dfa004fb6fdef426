#include "runtime/cuda/context.h"

#include <string>

#include "chanwise/error.h"
#include "runtime/once_map.h"

namespace chanwise::cuda {

CUdevice device_handle(int device) {
  int count = 0;
  driver().count_devices(&count);
  if (device < 0 || device >= count) {
    throw DeviceError("there is no CUDA device " + std::to_string(device) + ": this process sees " +
                      std::to_string(count) + ", numbered from 0. Check the index and CUDA_VISIBLE_DEVICES.");
  }
  CUdevice handle = 0;
  driver().get_device(&handle, device);
  return handle;
}

CUcontext primary_context(int device) {
  // Never destroyed: device memory may be freed by destructors that run after ours would.
  static auto& contexts = *new OnceMap<int, CUcontext>;
  return contexts.get(device, [&] {
    CUcontext context = nullptr;
    driver().retain_primary_context(&context, device_handle(device));
    return context;
  });
}

}  // namespace chanwise::cuda
