#include "runtime/cpu/threads.h"

#include <pthread.h>

#include <algorithm>
#include <exception>
#include <limits>
#include <new>
#include <utility>
#include <vector>

// Declared here because a compiler that only lints this file may have no omp.h.
extern "C" int omp_get_max_threads() noexcept;

namespace chanwise::cpu {
namespace {

// About what it takes to start a thread that is spinning and to wait for it.
constexpr double least_cycles_per_thread = 10'000;

class OpenMp final : public ThreadPool {
 public:
  [[nodiscard]] int size() const override {
#ifdef _OPENMP
    return omp_get_max_threads();
#else
    return 1;
#endif
  }

  void run(int count, const std::function<void(int)>& work) override {
    // The team is always whole, because libgomp ends the threads that a smaller one leaves out.
#ifdef _OPENMP
#pragma omp parallel for schedule(static, 1)
#endif
    for (int index = 0; index < count; ++index) work(index);
  }
};

class OwnThread final : public ThreadPool {
 public:
  [[nodiscard]] int size() const override { return 1; }

  void run(int count, const std::function<void(int)>& work) override {
    for (int index = 0; index < count; ++index) work(index);
  }
};

std::atomic<ThreadPool*>& default_pool() {
  static std::atomic<ThreadPool*> pool = new OpenMp;
  return pool;
}

thread_local ThreadPool* scoped_pool = nullptr;

ThreadPool& current_pool() { return scoped_pool != nullptr ? *scoped_pool : *default_pool(); }

bool forked = false;
[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

struct Job {
  const std::function<void(Tasks&)>& work;
  std::vector<Tasks::WorkRange> shares;
  std::atomic_flag failed;
  std::exception_ptr failure;

  void run(int thread) {
    try {
      Tasks tasks(shares, thread);
      work(tasks);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
};

}  // namespace

void set_default_pool(ThreadPool& pool) { default_pool() = &pool; }

PoolScope::PoolScope(ThreadPool& pool) : outer_(std::exchange(scoped_pool, &pool)) {}

PoolScope::~PoolScope() { scoped_pool = outer_; }

std::optional<std::int64_t> Tasks::next() {
  for (; finished_ < shares_.size(); ++finished_) {
    WorkRange& share = shares_[(own_ + finished_) % shares_.size()];
    if (share.next.load(std::memory_order_relaxed) >= share.end) continue;
    if (const std::int64_t task = share.next.fetch_add(1, std::memory_order_relaxed); task < share.end) return task;
  }
  return std::nullopt;
}

void share_out(std::int64_t count, double cycles, const std::function<void(Tasks&)>& work) {
  ThreadPool& pool = current_pool();
  const double useful = std::min(static_cast<double>(count), cycles / least_cycles_per_thread);
  const bool alone = useful < 2 || (forked && scoped_pool == nullptr);
  const int threads = alone ? 1 : static_cast<int>(std::clamp<double>(pool.size(), 1, useful));
  Job job{.work = work, .shares = std::vector<Tasks::WorkRange>(threads)};
  for (int thread = 0; thread < threads; ++thread) {
    job.shares[thread].next.store(count * thread / threads, std::memory_order_relaxed);
    job.shares[thread].end = count * (thread + 1) / threads;
  }
  if (threads == 1) {
    job.run(0);
  } else {
    pool.run(threads, [&job](int thread) { job.run(thread); });
  }
  if (job.failure) std::rethrow_exception(job.failure);
}

void share_out_jobs(std::int64_t count, const std::function<void(std::int64_t)>& job) {
  const std::int64_t side_by_side = count - count % std::max(current_pool().size(), 1);
  share_out(side_by_side, std::numeric_limits<double>::infinity(), [&](Tasks& tasks) {
    OwnThread alone;
    const PoolScope scope(alone);
    while (const auto task = tasks.next()) job(*task);
  });
  for (std::int64_t index = side_by_side; index < count; ++index) job(index);
}

Scratch::~Scratch() { operator delete(data_, std::align_val_t{alignment}); }

std::byte* Scratch::reserve(std::size_t bytes) {
  if (bytes > size_) {
    auto* const larger = static_cast<std::byte*>(operator new(bytes, std::align_val_t{alignment}));
    operator delete(std::exchange(data_, larger), std::align_val_t{alignment});
    size_ = bytes;
  }
  return data_;
}

}  // namespace chanwise::cpu
