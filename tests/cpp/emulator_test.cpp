#include "emulator/emulator.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "core/element.h"
#include "device/types.h"
#include "emulator/kernels/pipeline_kernels.h"
#include "emulator/kernels/test_kernels.h"

namespace chanwise::emulator {
namespace {

using namespace test_kernels;
using testing::ContainsRegex;
using testing::HasSubstr;

Kernel test_kernel(std::string_view entry, Bug bug = Bug::none, DType dtype = DType::float16) {
  return {"emulator/kernels/test_kernels.cu", entry, {{"planted", static_cast<int>(bug)}, {"T", dtype}}};
}

template <class Container>
Buffer buffer_of(Container& values, bool writable) {
  return {values.data(), values.size() * sizeof values[0], writable};
}

/// Runs with the buffers as operands. Returns the fault's message, or nothing.
std::string fault_of(const Launch& launch, const std::vector<Buffer>& buffers, Target target = Target::nvidia) {
  Operands operands{};
  std::ranges::transform(buffers, operands.begin(), &Buffer::begin);
  try {
    run(launch, operands, nullptr, buffers, target);
  } catch (const Fault& fault) {
    return fault.what();
  }
  return "";
}

struct Reverse {
  explicit Reverse(Bug bug = Bug::none)
      : launch{.kernel = test_kernel("reverse", bug),
               .blocks = 2,
               .threads = 64,
               .shared_bytes = 512,
               .parameters = bytes_of(Reversal{.rounds = 2, .count = 250}),
               .pointers = {0, 1}} {
    std::iota(input.begin(), input.end(), 1);
  }

  std::string fault(Target target = Target::nvidia) {
    return fault_of(launch, {buffer_of(input, false), buffer_of(output, true)}, target);
  }

  Launch launch;
  std::vector<u32> input = std::vector<u32>(250);
  std::vector<u32> output = std::vector<u32>(256, ~0U);
};

struct Product {
  explicit Product(DType dtype, Bug bug = Bug::none)
      : launch{.kernel = test_kernel("product", bug, dtype),
               .blocks = 1,
               .threads = 32,
               .shared_bytes = 1024,
               .parameters = bytes_of(Repeats{2}),
               .pointers = {0, 1, 2}} {}

  std::string fault() { return fault_of(launch, {buffer_of(a, false), buffer_of(b, false), buffer_of(result, true)}); }

  Launch launch;
  alignas(16) std::array<u16, 256> a{}, b{}, result{};
};

TEST(Emulator, RunsARightKernel) {
  Reverse reverse;
  ASSERT_EQ(reverse.fault(), "");
  reverse.input.resize(256);
  for (int i = 0; i < 256; ++i) EXPECT_EQ(reverse.output[i], reverse.input[i ^ 63]) << "word " << i;
}

TEST(Emulator, PassesTheWorkspace) {
  Reverse reverse;
  reverse.launch.pointers = {3, workspace_slot};
  const std::array buffers{buffer_of(reverse.input, false), buffer_of(reverse.output, true)};
  run(reverse.launch, {nullptr, nullptr, nullptr, reverse.input.data()}, reverse.output.data(), buffers);
  EXPECT_EQ(reverse.output[0], reverse.input[63]);
}

TEST(Emulator, FindsWhatIsWrongOnlyOnAWavefrontOf64) {
  EXPECT_EQ(Reverse().fault(Target::amd_wave64), "");
  for (const auto& [bug, message] : {std::pair{Bug::barrier_for_each_warp, "divergence: at sync_block"},
                                     {Bug::shuffle_across_warps, "reads lane 32, in the other warp"}}) {
    EXPECT_EQ(Reverse(bug).fault(Target::amd_wave32), "");
    EXPECT_THAT(Reverse(bug).fault(Target::amd_wave64), HasSubstr(message));
  }
}

TEST(Emulator, FindsPlantedBugs) {
  const std::pair<Bug, const char*> cases[] = {
      {Bug::no_commit, "thread 0: missing wait: shared read at offset 128, where a copy by thread 32 is in flight"},
      {Bug::no_wait, "missing wait"},
      {Bug::wait_leaves_group, "missing wait"},
      {Bug::wait_after_barrier, "missing wait"},
      {Bug::no_barrier, "thread 32: missing barrier: shared write at offset 128 races with a read by thread 0"},
      {Bug::no_barrier_before_reuse, "missing barrier: shared read at offset 0 races with a write by thread 0"},
      {Bug::no_warp_sync, "thread 0: missing barrier: shared read at offset 380 races with a write by thread 31"},
      {Bug::same_destination, "thread 1: missing barrier: shared write at offset 256 races with a write by thread 0"},
      {Bug::global_overrun, "block 1, thread 58: out-of-bounds global read of 4 bytes at .*offset 1000 of buffer 0"},
      {Bug::global_underrun, "block 0, thread 0: out-of-bounds global write of 4 bytes at .*offset -4 of buffer 1"},
      {Bug::global_misaligned, "misaligned global read of 4 bytes at .*offset 2 of buffer 0"},
      {Bug::store_to_input, "forbidden global write of 4 bytes at .*offset 0 of buffer 0"},
      {Bug::shared_overrun, "out-of-bounds shared write of 4 bytes at offset 512 of 512"},
      {Bug::shared_underrun, "thread 32: out-of-bounds shared read of 4 bytes at offset -4"},
      {Bug::shared_misaligned, "misaligned shared write of 4 bytes at offset 258"},
      {Bug::lane_exits, "thread 5: divergence: at the kernel's end while thread 4 is at sync_block"},
      {Bug::lane_skips_shuffle, "thread 5: divergence: at sync_warp while thread 4 is at a shuffle"},
      {Bug::barrier_in_both_branches, "thread 1: divergence: at sync_block while thread 0 is at sync_block"},
  };
  std::vector<Kernel> kernels;
  for (const auto& [bug, message] : cases) kernels.push_back(test_kernel("reverse", bug));
  precompile(kernels);
  for (const auto& [bug, message] : cases) {
    EXPECT_THAT(Reverse(bug).fault(), ContainsRegex(message)) << "bug " << static_cast<int>(bug);
  }
}

TEST(Emulator, NamesTheSourceLine) {
  EXPECT_THAT(Reverse(Bug::no_wait).fault(), ContainsRegex(R"(^reverse \(test_kernels.cu:[0-9]+\), block 0)"));
}

/// The definition: two threads touch the word, one of them writing, and nothing between them synchronises the two.
bool has_race(const Script& script) {
  const auto& steps = script.steps;
  const auto touches = [](Script::Step step) { return step.action == Script::read || step.action == Script::write; };
  for (int first = 0; first < std::ssize(steps); ++first) {
    if (!touches(steps[first])) continue;
    bool warps_synced = false;
    for (int second = first + 1; second < std::ssize(steps) && steps[second].action != Script::sync_block; ++second) {
      const Script::Step a = steps[first], b = steps[second];
      warps_synced |= b.action == Script::sync_warps;
      const bool ordered = a.thread == b.thread || (warps_synced && a.thread / 32 == b.thread / 32);
      if (touches(b) && !ordered && (a.action == Script::write || b.action == Script::write)) return true;
    }
  }
  return false;
}

TEST(Emulator, FindsExactlyTheRaces) {
  constexpr std::array actions{Script::read,       Script::read,       Script::read,      Script::write,
                               Script::sync_warps, Script::sync_warps, Script::sync_block};
  constexpr std::array threads{0, 1, 2, 32, 33};
  std::mt19937 random;
  Launch launch{.kernel = test_kernel("play"), .blocks = 2, .threads = 34, .shared_bytes = 4};
  for (int trial = 0; trial < 5000; ++trial) {
    Script script;
    for (auto& step : script.steps) step = {actions[random() % actions.size()], threads[random() % threads.size()]};
    launch.parameters = bytes_of(script);
    const std::string fault = fault_of(launch, {});
    ASSERT_EQ(fault.find("missing barrier") != std::string::npos, has_race(script)) << trial << ": " << fault;
  }
}

template <class Format>
void expect_plain_product(DType dtype) {
  Product product(dtype);
  std::mt19937 random;
  for (u16& value : product.a) value = Format::encode(random() % 15 - 7.0);
  for (u16& value : product.b) value = Format::encode(random() % 15 - 7.0);
  ASSERT_EQ(product.fault(), "");
  for (int i = 0; i < 256; ++i) {
    double sum = 0;
    for (int k = 0; k < 16; ++k) {
      sum += Format::decode(product.a[i / 16 * 16 + k]) * Format::decode(product.b[k * 16 + i % 16]);
    }
    EXPECT_EQ(product.result[i], Format::encode(2 * sum)) << "element " << i;
  }
}

TEST(Emulator, MultipliesFloat16Matrices) { expect_plain_product<Float16Format>(DType::float16); }
TEST(Emulator, MultipliesBFloat16Matrices) { expect_plain_product<BFloat16Format>(DType::bfloat16); }

TEST(Emulator, ChecksMatrixLoads) {
  EXPECT_THAT(Product(DType::float16, Bug::row_misaligned).fault(),
              HasSubstr("thread 3: misaligned shared read of 16 bytes at offset 104"));
  EXPECT_THAT(Product(DType::float16, Bug::no_sync_before_matrices).fault(),
              HasSubstr("thread 0: missing barrier: shared read at offset 0 races with a write by thread 0"));
  Product partial(DType::float16);
  partial.launch.threads = 20;
  EXPECT_THAT(partial.fault(), HasSubstr("load_matrices in a partial warp"));
}

TEST(Emulator, ShufflesAndPoisonsEveryBlockWhileAWarpHasExited) {
  const Launch launch{.kernel = test_kernel("survey"),
                      .blocks = 2,
                      .threads = 1024,
                      .shared_bytes = 2,
                      .parameters = bytes_of(Repeats{}),
                      .pointers = {0}};
  std::vector<std::array<double, 3>> output(2 * 992);
  ASSERT_EQ(fault_of(launch, {buffer_of(output, true)}), "");
  for (int i = 0; i < std::ssize(output); ++i) {
    const int first = 32 + i % 992 / 32 * 32;
    ASSERT_THAT(output[i], testing::ElementsAre(32 * first + 496, first, testing::IsNan())) << "thread " << i;
  }
}

struct Relayed {
  static constexpr int rows = 80;

  /// The input's map may end before its rows do.
  explicit Relayed(Feed feed, Slip slip = Slip::none, u32 input_columns = 16) {
    TensorMap map{.pointer = 1, .size = {16, rows, 1, 1, 1}, .box = {16, 16, 1, 1, 1}, .stride_bytes = {0, 32}};
    Relay relay{.input = map, .output = map, .tiles = rows / 16, .feed = feed, .slip = slip};
    relay.input.pointer = 0;
    relay.input.swizzle = 32;
    relay.input.size[0] = input_columns;
    std::iota(input.begin(), input.end(), 1);
    fault = fault_of({.kernel = {"emulator/kernels/pipeline_kernels.cu", "relay", {{"tensor_maps", 2}}},
                      .blocks = 2,
                      .threads = 96,
                      .shared_bytes = 2048,
                      .parameters = bytes_of(relay),
                      .pointers = {0, 1}},
                     {buffer_of(input, false), buffer_of(output, true)});
  }

  alignas(16) std::array<u16, 16 * rows> input{}, output{};
  std::string fault;
};

TEST(Emulator, RunsAPipeline) {
  for (const auto& [feed, columns] :
       {std::pair{Feed::engine, 16}, {Feed::engine, 11}, {Feed::spans, 16}, {Feed::copies, 16}}) {
    const Relayed relayed(feed, Slip::none, columns);
    ASSERT_EQ(relayed.fault, "");
    for (int i = 0; i < std::ssize(relayed.output); ++i) {
      const int row = i / 128 * 8 + i % 8, column = i % 16 / 8 * 8 + i / 16 % 8;
      ASSERT_EQ(relayed.output[i], column < columns ? relayed.input[16 * row + column] : 0) << "element " << i;
    }
  }
}

TEST(Emulator, FindsAPipelinesSlips) {
  const std::pair<Slip, const char*> cases[] = {
      {Slip::no_wait_for_data, "missing barrier: shared (read|write) at offset 0 races"},
      {Slip::stale_parity, "deadlock|missing barrier"},
      {Slip::no_wait_for_room, "missing barrier: shared write at offset 0 races with a write by an asynchronous copy"},
      {Slip::arrival_before_warp_sync, "missing barrier: shared write at offset 0 races with a read by warp 1"},
      {Slip::too_many_arrivals, "wrong number of arrivals: in phase 0 it has 2 of 1"},
      {Slip::no_publish, "missing publish_shared"},
      {Slip::no_wait_before_reuse, "missing wait: shared write at offset 1024"},
      {Slip::no_wait_at_end, "missing wait: the copy engine may still read"},
  };
  for (const Feed feed : {Feed::engine, Feed::copies}) {
    for (const auto& [slip, message] : cases) {
      EXPECT_THAT(Relayed(feed, slip).fault, ContainsRegex(message)) << "slip " << static_cast<int>(slip);
    }
  }
  EXPECT_THAT(
      Relayed(Feed::engine, Slip::too_few_bytes).fault,
      ContainsRegex("deadlock.*warp 1 is at wait_barrier .pipeline_kernels.cu:[0-9]+. for phase 0.*lacks 16 bytes"));
  EXPECT_THAT(Relayed(Feed::engine, Slip::none, 0).fault, HasSubstr("cannot take a tensor map"));
}

TEST(Emulator, RefusesInvalidLaunches) {
  const auto fault_with = [](auto change) {
    Reverse reverse;
    change(reverse.launch);
    return reverse.fault();
  };
  EXPECT_THAT(fault_with([](Launch& launch) { launch.blocks = 0; }), HasSubstr("invalid launch: 0 blocks"));
  EXPECT_THAT(fault_with([](Launch& launch) { launch.threads = 96; }),
              HasSubstr("96 threads, where the kernel takes 1 to 64"));
  EXPECT_THAT(fault_with([](Launch& launch) { launch.shared_bytes = 1 << 20; }), HasSubstr("bytes of shared memory"));
  EXPECT_THAT(fault_with([](Launch& launch) { launch.parameters.resize(12); }),
              HasSubstr("12 bytes of parameters, where the kernel takes 8"));
  EXPECT_THAT(fault_with([](Launch& launch) { launch.pointers.pop_back(); }),
              HasSubstr("1 pointers, where the kernel takes 2"));
  EXPECT_THAT(fault_of({.kernel = test_kernel("play"), .blocks = 1, .threads = 1025}, {}),
              HasSubstr("1025 threads, where the kernel takes 1 to 1024"));
}

TEST(Emulator, ReportsTheCompilersErrors) {
  const std::array kernels{test_kernel("absent")};
  EXPECT_THAT([&] { precompile(kernels); }, testing::ThrowsMessage<std::runtime_error>(ContainsRegex("error.*absent")));
}

}  // namespace
}  // namespace chanwise::emulator
