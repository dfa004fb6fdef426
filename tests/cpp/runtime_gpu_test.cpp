// The runtime on a real card: contexts, threads and graph capture. The operators' tests cover the kernels themselves.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <future>
#include <stdexcept>
#include <string>
#include <vector>

#include "plan/choice.h"
#include "runtime/cuda/context.h"
#include "runtime/gpu/runtime.h"
#include "runtime/gpu/tools.h"

namespace chanwise::cuda {
namespace {

using namespace gpu;
using testing::Each;
using testing::HasSubstr;
using testing::ThrowsMessage;

Memory filled(int device, std::size_t count, float value) {
  Memory memory(Device::cuda(device), count * sizeof value);
  memory.upload(std::vector(count, value).data());
  return memory;
}

std::vector<float> contents(const Memory& memory, std::size_t count) {
  std::vector<float> values(count);
  memory.download(values.data());
  return values;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  driver().get_current_context(&context);
  return context;
}

/// Slides `taps` ones over ones, so that every output is `taps`. Each count gets a kernel that no other test has
/// loaded, and asks for all the shared memory that the card allows.
class BoxFilter {
 public:
  BoxFilter(int device, int taps)
      : device_(device),
        taps_(taps),
        input_(filled(device, outputs + taps - 1, 1)),
        weight_(filled(device, taps, 1)),
        output_(filled(device, outputs, 0)) {}

  void plan_and_run(void* stream) const {
    const Depthwise problem{.input = View::dense(DType::float32, {1, 1, outputs + taps_ - 1}),
                            .weight = View::dense(DType::float32, {1, 1, taps_}),
                            .output = View::dense(DType::float32, {1, 1, outputs})};
    const Gpu& gpu = describe(Device::cuda(device_));
    std::vector<Launch> launches = choose(problem, &gpu, {.algorithm = "general"}).schedule.launches;
    launches.at(0).kernel.constants.push_back({"TEST_VARIANT", taps_});
    launches.at(0).shared_bytes = gpu.shared_bytes_per_block;
    Program(Device::cuda(device_), launches).run({input_.data(), weight_.data(), output_.data()}, nullptr, stream);
  }

  [[nodiscard]] std::vector<float> result() const { return contents(output_, outputs); }

 private:
  static constexpr int outputs = 100;

  int device_;
  int taps_;
  Memory input_;
  Memory weight_;
  Memory output_;
};

class GpuRuntime : public testing::Test {
 protected:
  void SetUp() override {
    if (device_count(Device::Kind::cuda) == 0) GTEST_SKIP() << "needs a GPU";
  }
};

TEST_F(GpuRuntime, DescribesTheCard) {
  const Gpu& gpu = describe(Device::cuda());
  EXPECT_FALSE(gpu.name.empty());
  EXPECT_GE(gpu.architecture, 70);
  EXPECT_GT(gpu.multiprocessors, 0);
  EXPECT_GE(gpu.shared_bytes_per_block, 48 << 10);
  EXPECT_GE(gpu.shared_bytes_per_multiprocessor, gpu.shared_bytes_per_block);
  // Wide bounds that a wrong unit would still miss: 0.3 to 10 GHz, and 30 GB/s to 30 TB/s.
  EXPECT_THAT(gpu.cycles_per_us, testing::AllOf(testing::Gt(300), testing::Lt(10'000)));
  EXPECT_THAT(gpu.bytes_per_us, testing::AllOf(testing::Gt(3e4), testing::Lt(3e7)));
}

TEST_F(GpuRuntime, RejectsABadIndex) {
  for (const int device : {-1, device_count(Device::Kind::cuda)}) {
    const auto says_so = ThrowsMessage<DeviceError>(HasSubstr("no CUDA device " + std::to_string(device)));
    EXPECT_THAT([&] { describe(Device::cuda(device)); }, says_so);
    EXPECT_THAT([&] { return Program(Device::cuda(device), {}); }, says_so);
  }
}

TEST_F(GpuRuntime, MemoryMayBeEmptyAndReportsExhaustion) {
  Memory empty(Device::cuda(), 0);
  empty.upload(nullptr);
  empty.download(nullptr);
  EXPECT_EQ(empty.data(), nullptr);
  EXPECT_THAT([] { return Memory(Device::cuda(), std::size_t{1} << 41); },
              ThrowsMessage<DeviceError>(HasSubstr("OUT_OF_MEMORY")));
}

TEST_F(GpuRuntime, CopiesOnTheDefaultStream) {
  const Memory from = filled(0, 1000, 3);
  const Memory to = filled(0, 1000, 0);
  copy_async(Device::Kind::cuda, to.data(), from.data(), 1000 * sizeof(float), nullptr);
  EXPECT_THAT(contents(to, 1000), Each(3));
}

TEST_F(GpuRuntime, TimesACopyAtAboutTheRateOfMemory) {
  constexpr std::size_t bytes = 256 << 20;  // more than any card's cache
  const Memory from(Device::cuda(), bytes);
  const Memory to(Device::cuda(), bytes);
  const double us = time_us(Device::cuda(), 4, [&](int, void* stream) {
    copy_async(Device::Kind::cuda, to.data(), from.data(), bytes, stream);
  });
  const double floor_us = 2 * bytes / describe(Device::cuda()).bytes_per_us;
  EXPECT_GT(us, floor_us / 2);
  EXPECT_LT(us, floor_us * 20);
}

TEST_F(GpuRuntime, TimingEndsItsCaptureAfterAnException) {
  EXPECT_THROW(time_us(Device::cuda(), 1, [](int, void*) { throw std::range_error("from the caller"); }),
               std::range_error);
  EXPECT_THAT(contents(filled(0, 4, 1), 4), Each(1));
}

TEST_F(GpuRuntime, NeitherCompilesNorLaunchesAnEmptyGrid) {
  const Launch launch{.kernel = {.file = "absent.cu", .entry = "absent"}, .blocks = 0, .threads = 32};
  EXPECT_NO_THROW(Program(Device::cuda(), {launch}).run({}, nullptr, nullptr));
}

TEST_F(GpuRuntime, PlansAndRunsColdInsideACapture) {
  const BoxFilter filter(0, 37);
  time_us(Device::cuda(), 1, [&](int, void* stream) { filter.plan_and_run(stream); });
  EXPECT_THAT(filter.result(), Each(37));
}

TEST_F(GpuRuntime, ServesThreadsWithoutAContextAndLeavesThemSo) {
  const auto work = [] {
    const BoxFilter filter(0, 38);
    filter.plan_and_run(nullptr);
    EXPECT_THAT(filter.result(), Each(38));
    EXPECT_EQ(current_context(), nullptr);
  };
  std::vector<std::future<void>> threads(8);
  for (auto& thread : threads) thread = std::async(std::launch::async, work);
  for (auto& thread : threads) thread.get();
}

TEST_F(GpuRuntime, RunsOnEveryCardWhileTheFirstIsCurrent) {
  const ContextScope first(device_handle(0));
  CUcontext context = current_context();
  for (int device = 0; device < device_count(Device::Kind::cuda); ++device) {
    const BoxFilter filter(device, 39);
    filter.plan_and_run(nullptr);
    EXPECT_THAT(filter.result(), Each(39));
    EXPECT_EQ(current_context(), context);
  }
}

TEST_F(GpuRuntime, StaysInAContextOfTheCallersOwn) {
  CUcontext own = nullptr;
  ASSERT_EQ(driver().library.function<int(CUcontext*, unsigned, CUdevice)>("cuCtxCreate_v2")(&own, 0, 0), 0);
  {
    const BoxFilter filter(0, 40);
    const ContextScope scope(device_handle(0));
    EXPECT_EQ(current_context(), own);
    filter.plan_and_run(nullptr);
    EXPECT_THAT(filter.result(), Each(40));
  }
  EXPECT_EQ(driver().library.function<int(CUcontext)>("cuCtxDestroy_v2")(own), 0);
}

// Later filters find their kernel loaded, and its shared memory allowed, from before the reset.
TEST_F(GpuRuntime, OutlivesAResetOfThePrimaryContext) {
  const auto run_and_reset = [] {
    {
      const BoxFilter filter(0, 41);
      filter.plan_and_run(nullptr);
      EXPECT_THAT(filter.result(), Each(41));
    }
    EXPECT_EQ(driver().library.function<int(CUdevice)>("cuDevicePrimaryCtxReset_v2")(device_handle(0)), 0);
  };
  run_and_reset();
  const ContextScope stays_current(device_handle(0));  // as it does for a thread that calls cudaDeviceReset
  run_and_reset();
  run_and_reset();
}

}  // namespace
}  // namespace chanwise::cuda
