#include "torch/threads.h"

#include <cstdint>

#include "runtime/cpu/threads.h"
#include "torch/abi.h"

namespace chanwise::torch {
namespace {

int pool_size() {
  std::uint32_t threads = 1;
  check(abi().get_num_threads(&threads));
  return static_cast<int>(threads);
}

void run_on_pool(int count, cpu::ThreadPool::Body body, void* context) {
  check(abi().parallel_for(0, count, 1, body, context));
}

}  // namespace

void use_threads() {
  static constexpr cpu::ThreadPool pool{.size = pool_size, .run = run_on_pool};
  cpu::use_pool(&pool);
}

}  // namespace chanwise::torch
