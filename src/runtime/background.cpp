#include "runtime/background.h"

#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace chanwise {
namespace {

std::size_t usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : std::thread::hardware_concurrency();
}

class Background {
 public:
  static Background& instance() {
    static auto& background = *new Background;
    return background;
  }

  void add(std::function<void()> job) {
    const std::scoped_lock lock(gate_, mutex_);
    if (closed_) return;
    try {
      if (idle_ <= jobs_.size() && threads_.size() < usable_cores())
        threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    } catch (const std::system_error&) {
      if (threads_.empty()) return;  // The process may have no more threads.
    }
    jobs_.push_back(std::move(job));
    arrived_.notify_one();
  }

  void close() {
    const std::scoped_lock lock(gate_);
    closed_ = true;
    stop_threads();
  }

 private:
  // A child has none of the threads, and so could never take the locks that they held in the compiler.
  Background() {
    const auto reopen = [] { instance().gate_.unlock(); };
    pthread_atfork([] { instance().gate_.lock(), instance().stop_threads(); }, reopen, reopen);
  }

  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (true) {
      ++idle_;
      const bool has_job = arrived_.wait(lock, stop, [&] { return !jobs_.empty(); });
      --idle_;
      if (!has_job) return;
      const std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
      lock.lock();
    }
  }

  void stop_threads() {
    {
      const std::scoped_lock lock(mutex_);
      jobs_.clear();
    }
    threads_.clear();
  }

  std::mutex gate_;  // for these two, and held across a fork
  bool closed_ = false;
  std::vector<std::jthread> threads_;

  std::mutex mutex_;  // for the rest
  std::condition_variable_any arrived_;
  std::deque<std::function<void()>> jobs_;
  std::size_t idle_ = 0;
};

// `exit` destroys its thread's objects before all static ones. An `atexit` handler would be too late for those that the
// compiler makes during a compile.
struct ClosesAtExit {
  ~ClosesAtExit() {
    if (syscall(SYS_gettid) == getpid()) close_background();  // glibc 2.28 has no gettid
  }
};

}  // namespace

void queue_in_background(std::function<void()> job) {
  thread_local const ClosesAtExit closes;
  Background::instance().add(std::move(job));
}

void close_background() { Background::instance().close(); }

}  // namespace chanwise
