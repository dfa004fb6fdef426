// The threads that CPU kernels run on: OpenMP's, or those of the framework or the program that calls us.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "chanwise/threads.h"

namespace chanwise::cpu {

/// Replaces OpenMP for the whole process. The pool must outlive its use.
void set_default_pool(ThreadPool& pool);

/// While it lives, the work that this thread shares out goes to `pool`.
class PoolScope {
 public:
  explicit PoolScope(ThreadPool& pool);
  PoolScope(const PoolScope&) = delete;
  PoolScope& operator=(const PoolScope&) = delete;
  ~PoolScope();

 private:
  ThreadPool* outer_;
};

/// Hands tasks to one thread. It begins with a share of neighbouring ones, the same in every call so that their data
/// may still be in its cache, and then helps with the shares of the others.
class Tasks {
 public:
  struct alignas(128) WorkRange {  // apart from the others by the two cache lines that are fetched together
    std::atomic<std::int64_t> next;
    std::int64_t end;
  };

  Tasks(std::span<WorkRange> shares, std::size_t own) : shares_(shares), own_(own) {}

  std::optional<std::int64_t> next();

 private:
  std::span<WorkRange> shares_;
  std::size_t own_;
  std::size_t finished_ = 0;
};

/// Has tasks 0 to `count` - 1 done by calls of `work`, on as many threads as `cycles` of work in all are worth. In a
/// forked child the default pool gives one, because OpenMP would wait there for threads that the fork left behind.
void share_out(std::int64_t count, double cycles, const std::function<void(Tasks&)>& work);

/// Runs large jobs that share out work themselves. Each has one thread while there are enough for all, and then all.
void share_out_jobs(std::int64_t count, const std::function<void(std::int64_t)>& job);

/// Memory that only grows, so that a thread which keeps it allocates nothing in later calls.
class Scratch {
 public:
  static constexpr std::size_t alignment = 128;

  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  /// The contents are undefined.
  std::byte* reserve(std::size_t bytes);

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace chanwise::cpu
