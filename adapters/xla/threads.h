// XLA's intra-op threads, lent to the CPU kernels.
#pragma once

#include <xla/ffi/api/ffi.h>

#include "chanwise/threads.h"

namespace chanwise::jax {

/// A handler may itself be on one of these threads, and all the others may be in handlers too. So the caller makes
/// every call that no other thread has begun, and waits only for those that are under way.
class XlaThreads final : public ThreadPool {
 public:
  explicit XlaThreads(xla::ffi::ThreadPool& pool) : pool_(pool) {}

  [[nodiscard]] int size() const override;
  void run(int count, const std::function<void(int)>& work) override;

 private:
  xla::ffi::ThreadPool& pool_;
};

}  // namespace chanwise::jax
