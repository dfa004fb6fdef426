// The parts of the runtime that need neither a GPU nor NVRTC.
#include "runtime/gpu/runtime.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <future>
#include <stdexcept>
#include <thread>
#include <vector>

#include "chanwise/error.h"
#include "cpp/runtime_test_support.h"
#include "runtime/cuda/driver.h"
#include "runtime/gpu/tools.h"
#include "runtime/log.h"
#include "runtime/once_map.h"

namespace chanwise {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

TEST(Log, PrintsOnlyWhenSwitchedOn) {
  const auto printed = [](const std::optional<std::string>& setting) {
    const ScopedVariable variable("CHANWISE_LOG", setting);
    return stderr_of([] { log("hello"); });
  };
  EXPECT_EQ(printed("1"), "chanwise: hello\n");
  EXPECT_EQ(printed("0"), "");
  EXPECT_EQ(printed(""), "");
  EXPECT_EQ(printed(std::nullopt), "");
}

TEST(Log, PrintsEachWarningOnce) {
  const auto warn = [] {
    for (const char* line : {"one", "two", "one"}) warn_once(line);
  };
  EXPECT_EQ(stderr_of(warn), "chanwise: warning: one\nchanwise: warning: two\n");
}

TEST(OnceMap, MakesAValueOnceForManyThreads) {
  OnceMap<int, int> map;
  std::atomic<int> made = 0;
  const auto make = [&] {
    std::this_thread::sleep_for(20ms);
    return ++made;
  };
  std::vector<std::future<int>> values(8);
  for (auto& value : values) value = std::async(std::launch::async, [&] { return map.get(0, make); });
  for (auto& value : values) EXPECT_EQ(value.get(), 1);
}

TEST(OnceMap, OtherKeysDoNotWait) {
  OnceMap<int, bool> map;
  std::future<bool> other;
  const auto another_thread_finishes = [&] {
    other = std::async(std::launch::async, [&] { return map.get(1, [] { return true; }); });
    return other.wait_for(30s) == std::future_status::ready;
  };
  EXPECT_TRUE(map.get(0, another_thread_finishes));
}

TEST(OnceMap, TriesAgainAfterAFailure) {
  OnceMap<int, int> map;
  EXPECT_THROW(map.get(0, []() -> int { throw std::runtime_error("not yet"); }), std::runtime_error);
  EXPECT_EQ(map.get(0, [] { return 7; }), 7);
}

TEST(SharedLibrary, NamesAMissingFunction) {
  EXPECT_FALSE(SharedLibrary::load("libchanwise-absent.so"));
  const SharedLibrary libc = SharedLibrary::loaded("libc.so.6");
  ASSERT_TRUE(libc);
  EXPECT_EQ(libc.function<int(int)>("abs")(-3), 3);
  EXPECT_THAT([&] { return libc.function<void()>("absent"); },
              ThrowsMessage<DeviceError>(HasSubstr("libc.so.6 has no absent")));
}

TEST(NoDriver, EveryEntryPointSaysWhatToDo) {
  if (cuda::driver_major_version()) GTEST_SKIP() << "there is a driver";
  EXPECT_EQ(gpu::device_count(Device::Kind::cuda), 0);
  const auto says_so = ThrowsMessage<DeviceError>(AllOf(HasSubstr("no NVIDIA driver"), HasSubstr("Install")));
  EXPECT_THAT([] { gpu::describe(Device::cuda()); }, says_so);
  EXPECT_THAT([] { return gpu::Program(Device::cuda(), {}); }, says_so);
  EXPECT_THAT([] { return gpu::Memory(Device::cuda(), 16); }, says_so);
  EXPECT_THAT([] { gpu::time_us(Device::cuda(), 1, [](int, void*) {}); }, says_so);
}

}  // namespace
}  // namespace chanwise
