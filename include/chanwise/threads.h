// Lending threads to the CPU kernels.
#pragma once

#include <functional>

namespace chanwise {

/// A caller's own threads, for `Plan::run`. Results are the same bits on any pool.
class ThreadPool {
 public:
  virtual ~ThreadPool() = default;

  /// How many calls can run at once.
  [[nodiscard]] virtual int size() const = 0;

  /// Calls `work(index)` once for each index below `count`, which is at most `size()`, and returns when all those calls
  /// have. They throw nothing and never wait for each other, so any threads may make them, in any order.
  virtual void run(int count, const std::function<void(int index)>& work) = 0;
};

}  // namespace chanwise
