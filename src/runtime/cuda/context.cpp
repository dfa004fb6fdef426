#include "runtime/cuda/context.h"

#include <string>

#include "chanwise/error.h"
#include "runtime/cuda/platform.h"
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

ContextScope::ContextScope(CUdevice card) : card_(card) {
  CUcontext context = nullptr;
  driver_.get_current_context(&context);
  // A context that a reset has ended is still current, but has no id.
  if (unsigned long long id = 0; context != nullptr && driver_.get_context_id.ignoring_failure(context, &id) == 0) {
    CUdevice current = 0;
    driver_.get_context_device(&current);
    if (current == card) return;
  }

  // One reference is kept until the process ends. Another is taken each time, which revives the context after a reset.
  static auto& kept = *new OnceMap<CUdevice, CUcontext>;
  const auto retain = [&] {
    driver_.retain_primary_context(&context, card);
    return context;
  };
  kept.get(card, retain);
  driver_.push_context(retain());
  switched_ = true;
}

ContextScope::~ContextScope() {
  if (!switched_) return;
  CUcontext popped = nullptr;
  driver_.pop_context.ignoring_failure(&popped);
  driver_.release_primary_context.ignoring_failure(card_);
}

// A green context has no stream for each thread. Its other streams do not block, so its default one disturbs none.
CUstream Platform::own_stream() {
  constexpr const char* name = "cuStreamGetGreenCtx";  // which came with green contexts, in CUDA 12.4
  const SharedLibrary& library = driver().library;
  void* green = nullptr;
  if (library.has(name)) library.function<CUresult(CUstream, void**)>(name)(nullptr, &green);
  return green != nullptr ? nullptr : reinterpret_cast<CUstream>(stream_per_thread);
}

}  // namespace chanwise::cuda
