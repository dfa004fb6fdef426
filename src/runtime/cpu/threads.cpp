#include "runtime/cpu/threads.h"

#include <pthread.h>

#include <algorithm>
#include <exception>
#include <new>
#include <utility>
#include <vector>

// Declared here because a compiler that only lints this file may have no omp.h.
extern "C" int omp_get_max_threads() noexcept;

namespace chanwise::cpu {
namespace {

// About what it takes to start a thread that is spinning and to wait for it.
constexpr double least_cycles_per_thread = 10'000;

#ifdef _OPENMP
constexpr ThreadPool default_pool{.size = omp_get_max_threads,
                                  .run = [](int count, ThreadPool::Body body, void* context) {
// The team is always whole, because libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel for schedule(static, 1)
                                    for (int index = 0; index < count; ++index) body(index, index + 1, context);
                                  }};
#else
constexpr ThreadPool default_pool{.size = [] { return 1; }};
#endif

std::atomic<const ThreadPool*> current_pool = &default_pool;

bool forked = false;
[[maybe_unused]] const int watching_forks = pthread_atfork(nullptr, nullptr, [] { forked = true; });

struct Job {
  const std::function<void(Tasks&)>& work;
  std::vector<Tasks::Share> shares;
  std::atomic_flag failed;
  std::exception_ptr failure;

  static void run(std::int64_t begin, std::int64_t /*end*/, void* context) {
    Job& job = *static_cast<Job*>(context);
    try {
      Tasks tasks(job.shares, begin);
      job.work(tasks);
    } catch (...) {
      if (!job.failed.test_and_set()) job.failure = std::current_exception();
    }
  }
};

}  // namespace

void use_pool(const ThreadPool* pool) { current_pool = pool != nullptr ? pool : &default_pool; }

std::optional<std::int64_t> Tasks::next() {
  for (; finished_ < shares_.size(); ++finished_) {
    Share& share = shares_[(own_ + finished_) % shares_.size()];
    if (share.next.load(std::memory_order_relaxed) >= share.end) continue;
    if (const std::int64_t task = share.next.fetch_add(1, std::memory_order_relaxed); task < share.end) return task;
  }
  return std::nullopt;
}

void share_out(std::int64_t count, double cycles, const std::function<void(Tasks&)>& work) {
  const ThreadPool& pool = *current_pool;
  const double useful = std::min(static_cast<double>(count), cycles / least_cycles_per_thread);
  const int threads = forked || useful < 2 ? 1 : static_cast<int>(std::min<double>(useful, pool.size()));
  Job job{.work = work, .shares = std::vector<Tasks::Share>(threads)};
  for (int thread = 0; thread < threads; ++thread) {
    job.shares[thread].next.store(count * thread / threads, std::memory_order_relaxed);
    job.shares[thread].end = count * (thread + 1) / threads;
  }
  if (threads == 1) {
    Job::run(0, 1, &job);
  } else {
    pool.run(threads, Job::run, &job);
  }
  if (job.failure) std::rethrow_exception(job.failure);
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
