// Gives a thread the card that a call needs, and then restores what the caller had.
#pragma once

#include "runtime/cuda/driver.h"

namespace chanwise::cuda {

/// An index that names no card is a DeviceError.
CUdevice device_handle(int device);

/// The context that the CUDA runtime, and so every framework, uses for this card. It is kept until the process ends.
CUcontext primary_context(int device);

/// Makes a context current for a scope. The thread may have had another, or none, as PyTorch's autograd threads may.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) {
    CUcontext current = nullptr;
    driver_.get_current_context(&current);
    switched_ = current != context;
    if (switched_) driver_.push_context(context);
  }

  ~ContextScope() {
    CUcontext popped = nullptr;
    if (switched_) driver_.pop_context.ignoring_failure(&popped);
  }

  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  const Driver& driver_ = driver();
  bool switched_ = false;
};

}  // namespace chanwise::cuda
