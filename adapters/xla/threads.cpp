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

}  // namespace

int XlaThreads::size() const { return std::max(static_cast<int>(pool_.num_threads()), 1); }

void XlaThreads::run(int count, const std::function<void(int)>& work) {
  const auto job = std::make_shared<Job>(count, work);
  try {
    for (int helper = 1; helper < count; ++helper) pool_.Schedule([job] { job->help(); });
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): fewer threads do the same work
  }
  job->help();
  job->wait();
}

}  // namespace chanwise::jax
