// XLA's intra-op threads, lent to the CPU kernels.
#pragma once

#include "chanwise/threads.h"
#include "xla/api.h"

namespace chanwise::jax {

/// A handler may itself be on one of these threads, and all the others may be in handlers too. So the caller makes
/// every call that no other thread has begun, and waits only for those that are under way.
class XlaThreads final : public ThreadPool {
 public:
  explicit XlaThreads(const xla::CallFrame& frame) : frame_(frame) {}

  [[nodiscard]] int size() const override;
  void run(int count, const std::function<void(int)>& work) override;

 private:
  const xla::CallFrame& frame_;
};

}  // namespace chanwise::jax
