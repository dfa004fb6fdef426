// Plans one layer for the CPU, and runs it on this program's own buffers and threads.
#include <chanwise/plan.h>

#include <algorithm>
#include <barrier>
#include <cstddef>
#include <iostream>
#include <thread>
#include <vector>

namespace {

// Stands for the pool that a server has already. It takes one caller at a time, who does a share of the work.
class Pool final : public chanwise::ThreadPool {
 public:
  explicit Pool(int size) : meeting_(size) {
    for (int index = 1; index < size; ++index) workers_.emplace_back([this, index] { serve(index); });
  }

  ~Pool() override {
    work_ = nullptr;
    meeting_.arrive_and_wait();
  }

  [[nodiscard]] int size() const override { return static_cast<int>(workers_.size()) + 1; }
  [[nodiscard]] int runs() const { return runs_; }

  void run(int count, const std::function<void(int)>& work) override {
    ++runs_;
    count_ = count;
    work_ = &work;
    meeting_.arrive_and_wait();
    work(0);
    meeting_.arrive_and_wait();
  }

 private:
  void serve(int index) {
    for (meeting_.arrive_and_wait(); work_ != nullptr; meeting_.arrive_and_wait()) {
      if (index < count_) (*work_)(index);
      meeting_.arrive_and_wait();
    }
  }

  std::barrier<> meeting_;
  const std::function<void(int)>* work_ = nullptr;
  int count_ = 0;
  int runs_ = 0;
  std::vector<std::jthread> workers_;
};

}  // namespace

int main() try {
  using namespace chanwise;
  const View image = View::dense(DType::float32, {1, 32, 56, 56}, Layout::channels_last);
  const View filters = View::dense(DType::float32, {32, 1, 13, 13});
  const Plan plan(Depthwise{.input = image,
                            .weight = filters,
                            .output = image,
                            .window = with_same_padding(image.sizes, filters.sizes, {}),
                            .padding_mode = PaddingMode::reflect},
                  Device::cpu());

  Pool pool(4);
  std::vector<float> x(32 * 56 * 56);
  std::vector<float> w(32 * 13 * 13, 1);
  std::vector<float> y(x.size());
  std::vector<std::byte> workspace(plan.workspace_bytes());
  bool right = true;
  for (const float frame : {1.0F, 2.0F, 3.0F}) {
    std::ranges::fill(x, frame);
    plan.run({x.data(), w.data(), y.data()}, workspace.data(), pool);
    right = right && std::ranges::count(y, 13 * 13 * frame) == std::ssize(y);
  }
  std::cout << plan.algorithm() << " used the pool " << pool.runs() << " times: " << (right ? "right\n" : "WRONG\n");
  return right && pool.runs() > 0 ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
