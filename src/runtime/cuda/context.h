// Gives a thread the card that a call needs, and then restores what the caller had.
#pragma once

#include "runtime/cuda/driver.h"

namespace chanwise::cuda {

/// An index that names no card is a DeviceError.
CUdevice device_handle(int device);

/// Makes a card current for a scope. A context of that card which the thread has stays, be it a green one or the user's
/// own, since it says which stream a null one is. Else it is the primary context, which the CUDA runtime uses.
class ContextScope {
 public:
  explicit ContextScope(CUdevice card);
  ~ContextScope();

  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  const Driver& driver_ = driver();
  CUdevice card_;
  bool switched_ = false;
};

}  // namespace chanwise::cuda
