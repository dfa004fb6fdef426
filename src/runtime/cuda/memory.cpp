// Allocation and copies.
#include <bit>

#include "chanwise/error.h"
#include "runtime/cuda/context.h"
#include "runtime/cuda/tools.h"

namespace chanwise::cuda {
namespace {

CUdeviceptr address_of(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

}  // namespace

Memory::Memory(int device, std::size_t bytes) : bytes_(bytes), data_(nullptr, Free{primary_context(device)}) {
  if (bytes == 0) return;  // The driver rejects an empty allocation.
  const ContextScope context(data_.get_deleter().context);
  CUdeviceptr address = 0;
  driver().allocate(&address, bytes);
  data_.reset(std::bit_cast<void*>(address));
}

void Memory::upload(const void* host) {
  if (!data_) return;
  const ContextScope context(data_.get_deleter().context);
  driver().wait_for_context();  // The copy alone would not wait for non-blocking streams.
  driver().upload(address_of(data()), host, bytes_);
  driver().wait_for_context();  // It returns once the bytes are staged, which may be before they arrive.
}

void Memory::download(void* host) const {
  if (!data_) return;
  const ContextScope context(data_.get_deleter().context);
  driver().wait_for_context();
  driver().download(host, address_of(data()), bytes_);
}

void Memory::Free::operator()(void* data) const {
  try {
    const ContextScope scope(context);
    driver().wait_for_context();  // Kernels may still be using it, and freeing does not promise to wait.
    driver().free(address_of(data));
  } catch (const DeviceError&) {  // NOLINT(bugprone-empty-catch)
    // The context is broken or the process is ending, and either way the memory goes with it.
  }
}

void copy_async(void* to, const void* from, std::size_t bytes, void* stream) {
  if (bytes == 0) return;
  int device = 0;
  driver().get_pointer_attribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address_of(to));
  const ContextScope context(primary_context(device));
  driver().copy_async(address_of(to), address_of(from), bytes, static_cast<CUstream>(stream));
}

}  // namespace chanwise::cuda
