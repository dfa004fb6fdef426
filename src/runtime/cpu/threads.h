// The threads that CPU kernels run on: OpenMP's, or those of the framework that calls us.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

namespace chanwise::cpu {

struct ThreadPool {
  using Body = void (*)(std::int64_t begin, std::int64_t end, void* context);

  int (*size)();
  /// Calls `body` on ranges that together make [0, count), each on a thread of its own if it can, and waits for them.
  void (*run)(int count, Body body, void* context);
};

/// Replaces OpenMP for the whole process, or with null restores it. The pool must outlive its use.
void use_pool(const ThreadPool* pool);

/// Hands tasks to one thread. It begins with a share of neighbouring ones, the same in every call so that their data
/// may still be in its cache, and then helps with the shares of the others.
class Tasks {
 public:
  struct alignas(128) Share {  // apart from the others by the two cache lines that are fetched together
    std::atomic<std::int64_t> next;
    std::int64_t end;
  };

  Tasks(std::span<Share> shares, std::size_t own) : shares_(shares), own_(own) {}

  std::optional<std::int64_t> next();

 private:
  std::span<Share> shares_;
  std::size_t own_;
  std::size_t finished_ = 0;
};

/// Has tasks 0 to `count` - 1 done by calls of `work`, on as many threads as `cycles` of work in all are worth. In a
/// forked child that is one, because OpenMP would wait there for threads that the fork left behind.
void share_out(std::int64_t count, double cycles, const std::function<void(Tasks&)>& work);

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
