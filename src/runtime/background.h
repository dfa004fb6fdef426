// Threads that compile ahead of need. They touch no context or stream, so they cannot disturb a graph's capture.
#pragma once

#include <functional>
#include <future>
#include <utility>

namespace chanwise {

/// Queues a job that must not throw. It is dropped if the process forks or exits before a thread is free for it.
void queue_in_background(std::function<void()> job);

/// The result of `work`, from a background thread. Whoever waits for it before one has begun does the work instead.
template <class Work>
auto in_background(Work work) {
  auto result = std::async(std::launch::deferred, std::move(work)).share();
  queue_in_background([result] { result.wait(); });
  return result;
}

/// Drops the queued jobs, waits for the running ones, and takes no more. The compiler's destructors would otherwise run
/// under them. A main thread that has queued a job calls this as it exits.
void close_background();

}  // namespace chanwise
