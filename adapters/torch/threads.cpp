#include "torch/threads.h"

#include <cstdint>

#include "runtime/cpu/threads.h"
#include "torch/abi.h"

namespace chanwise::torch {
namespace {

class Pool final : public ThreadPool {
 public:
  [[nodiscard]] int size() const override {
    std::uint32_t threads = 1;
    check(abi().get_num_threads(&threads));
    return static_cast<int>(threads);
  }

  void run(int count, const std::function<void(int)>& work) override {
    using Work = std::function<void(int)>;
    const auto run_range = [](Int begin, Int end, void* context) {
      for (Int index = begin; index < end; ++index) (*static_cast<const Work*>(context))(static_cast<int>(index));
    };
    check(abi().parallel_for(0, count, 1, run_range, const_cast<Work*>(&work)));
  }
};

}  // namespace

void use_threads() {
  static auto* const pool = new Pool;
  cpu::set_default_pool(*pool);
}

}  // namespace chanwise::torch
