#include "torch/threads.h"

#include <dlfcn.h>

#include <cstdint>

#include "runtime/cpu/threads.h"
#include "torch/abi.h"

namespace chanwise::torch {
namespace {

// Not part of `abi()`, which fails on the older releases that the functions of chanwise.torch still serve.
Status (*get_num_threads)(std::uint32_t*) = nullptr;
Status (*parallel_for)(Int begin, Int end, Int grain, cpu::ThreadPool::Body, void* context) = nullptr;

int pool_size() {
  std::uint32_t threads = 1;
  check(get_num_threads(&threads));
  return static_cast<int>(threads);
}

void run_on_pool(int count, cpu::ThreadPool::Body body, void* context) {
  check(parallel_for(0, count, 1, body, context));
}

}  // namespace

void use_threads() {
  static constexpr cpu::ThreadPool pool{.size = pool_size, .run = run_on_pool};
  void* const library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return;
  get_num_threads = reinterpret_cast<decltype(get_num_threads)>(dlsym(library, "torch_get_num_threads"));
  parallel_for = reinterpret_cast<decltype(parallel_for)>(dlsym(library, "torch_parallel_for"));
  if (get_num_threads != nullptr && parallel_for != nullptr) cpu::use_pool(&pool);
}

}  // namespace chanwise::torch
