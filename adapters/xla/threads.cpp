#include "xla/threads.h"

#include <algorithm>
#include <atomic>
#include <latch>
#include <memory>
#include <new>

namespace chanwise::jax {
namespace {

// It outlives `run` in the hands of threads that come too late. They find no index left, and never touch `work`.
class Job {
 public:
  Job(int count, const std::function<void(int)>& work) : count_(count), work_(work), unfinished_(count) {}

  void help() {
    for (int index = next_++; index < count_; index = next_++) {
      work_(index);
      unfinished_.count_down();
    }
  }

  void wait() const { unfinished_.wait(); }

 private:
  int count_;
  const std::function<void(int)>& work_;
  std::atomic<int> next_ = 0;
  std::latch unfinished_;
};

void help_and_release(void* data) {
  const std::unique_ptr<std::shared_ptr<Job>> job(static_cast<std::shared_ptr<Job>*>(data));
  (*job)->help();
}

}  // namespace

int XlaThreads::size() const {
  std::int64_t threads = 0;
  xla::Query<std::int64_t*> query{.context = frame_.context, .value = &threads};
  return frame_.succeeded(frame_.api->count_threads(&query)) ? std::max(static_cast<int>(threads), 1) : 1;
}

void XlaThreads::run(int count, const std::function<void(int)>& work) {
  const auto job = std::make_shared<Job>(count, work);
  try {
    for (int helper = 1; helper < count; ++helper) {
      xla::Task task{.context = frame_.context, .run = help_and_release, .data = new std::shared_ptr(job)};
      if (!frame_.succeeded(frame_.api->schedule(&task))) task.run(task.data);
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): fewer threads do the same work
  }
  job->help();
  job->wait();
}

}  // namespace chanwise::jax
