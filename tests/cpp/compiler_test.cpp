// These need NVRTC, but no GPU.
#include "runtime/gpu/compiler.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <iostream>
#include <set>
#include <utility>
#include <vector>

#include "cpp/runtime_test_support.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/environment.h"
#include "runtime/library_search.h"
#include "runtime/sources.h"

namespace chanwise::cuda {
namespace {

namespace fs = std::filesystem;
using namespace gpu;
using testing::AllOf;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::MatchesRegex;
using testing::Not;
using testing::StartsWith;
using testing::ThrowsMessage;

Gpu sm(int architecture) { return {.architecture = architecture}; }

/// The quickest thing to compile: an embedded file with no entry point.
Kernel empty_kernel(int rows = 1) {
  return {.file = "device/ptx.cuh", .entry = "nothing", .constants = {{"rows", rows}}};
}

// Two full blocks on a multiprocessor leave 32 registers to a thread, so the 64 values of `light_and_heavy` spill.
constexpr const char* two_kernels = R"(
  #include "device/ptx.cuh"
  extern "C" __global__ void light(float* data) { data[chanwise::thread_index()] = 1; }
  extern "C" __global__ void __launch_bounds__(1024, 2) light_and_heavy(volatile float* data) {
    float values[64];
    for (int i = 0; i < 64; ++i) values[i] = data[i];
    for (int i = 0; i < 64; ++i) data[i] = values[63 - i];
  })";

TEST(Compiler, ReportsTheResourcesOfTheNamedEntry) {
  const Compiled light = compile_source(two_kernels, "light", sm(90));
  EXPECT_THAT(light.code, StartsWith("\177ELF"));
  EXPECT_GT(light.registers, 0);
  EXPECT_LT(light.registers, 32);
  EXPECT_EQ(light.stack_bytes, 0);
  EXPECT_EQ(light.spill_bytes, 0);
  EXPECT_GT(light.seconds, 0);

  const Compiled heavy = compile_source(two_kernels, "light_and_heavy", sm(90));
  EXPECT_EQ(heavy.registers, 32);
  EXPECT_GE(heavy.stack_bytes, 32 * 4);
  EXPECT_GE(heavy.spill_bytes, 2 * 32 * 4);
}

TEST(Compiler, PassesOnTheCompilersMessages) {
  EXPECT_THAT([] { compile_source("int value = misspelled;", "none", sm(90)); },
              ThrowsMessage<DeviceError>(AllOf(HasSubstr("\"misspelled\" is undefined"), HasSubstr("sm_90"))));
}

TEST(Compiler, ACardThatNoNvrtcKnowsGetsOlderMachineCodeOrPtx) {
  const std::vector of_nvrtc_12_8{75, 80, 86, 87, 89, 90, 100, 101, 120};
  for (const auto& [card, closest] : {std::pair{70, 0}, {88, 80}, {89, 89}, {103, 100}, {110, 100}, {121, 120}}) {
    EXPECT_EQ(closest_architecture(card, of_nvrtc_12_8), closest) << card;
  }
  EXPECT_EQ(nvrtc_for(99).compiles_for(), 90);
  EXPECT_THAT(compile_source(two_kernels, "light", sm(99)).code, StartsWith("\177ELF"));
  EXPECT_THAT(compile_source(two_kernels, "light", sm(990)).code,
              AllOf(HasSubstr(".target sm_" + std::to_string(nvrtc_for(990).compiles_for()) + "\n"),
                    HasSubstr(".entry light")));
}

TEST(Compiler, SaysThatACardIsTooOld) {
  EXPECT_THAT([] { compile(empty_kernel(), sm(61)); }, ThrowsMessage<DeviceError>(HasSubstr("too old")));
}

TEST(Compiler, CompilesOnlyWhatTheCacheLacks) {
  const ScratchFolder folder;
  const ScopedVariable logging("CHANWISE_LOG", "1");
  std::string cubin;
  const auto log_of_fetching = [&](const Kernel& kernel) {
    KernelCache cache(folder.path());
    return stderr_of([&] { cubin = cached_code(kernel, sm(90), cache); });
  };
  const auto one_compile = MatchesRegex("chanwise: compiled nothing in [0-9]+\\.[0-9]{2} s\n");

  EXPECT_THAT(log_of_fetching(empty_kernel()), one_compile);
  const std::string compiled = std::exchange(cubin, "");
  EXPECT_THAT(log_of_fetching(empty_kernel()), IsEmpty());
  EXPECT_EQ(cubin, compiled);

  fs::resize_file(*fs::directory_iterator(folder.path() / "kernels"), 0);
  EXPECT_THAT(log_of_fetching(empty_kernel()), one_compile);
  EXPECT_THAT(log_of_fetching(empty_kernel()), IsEmpty());

  EXPECT_THAT(log_of_fetching(empty_kernel(2)), one_compile);
}

TEST(Compiler, WorksWithoutADisk) {
  KernelCache unusable("/dev/null");
  std::string cubin;
  EXPECT_THAT(stderr_of([&] { cubin = cached_code(empty_kernel(), sm(90), unusable); }), HasSubstr("cannot store"));
  EXPECT_THAT(cubin, StartsWith("\177ELF"));
}

TEST(CacheKey, ChangesWithAllThatChangesTheBinary) {
  const auto key = [](const Kernel& kernel, int architecture = 90) {
    return nvrtc_for(architecture).cache_key(translation_unit(kernel));
  };
  const std::vector keys{
      key(empty_kernel()),
      key(empty_kernel(), 89),
      key(empty_kernel(2)),
      key({.file = "device/types.h", .constants = {{"rows", 1}}}),
      key({.file = "device/ptx.cuh", .constants = {{"columns", 1}}}),
      key({.file = "device/ptx.cuh", .constants = {{"rows", true}}}),
      key({.file = "device/ptx.cuh", .constants = {{"rows", DType::float16}}}),
      key({.file = "device/ptx.cuh", .constants = {{"rows", DType::bfloat16}}}),
  };
  EXPECT_EQ(std::set(keys.begin(), keys.end()).size(), keys.size());

  EXPECT_THAT(keys[0], HasSubstr("NVRTC " + nvrtc_for(90).version()));
  for (const SourceFile& file : included_sources(translation_unit(empty_kernel()))) {
    EXPECT_THAT(keys[0], HasSubstr(std::string(file.text))) << file.path;
  }
  EXPECT_THAT(keys[0], Not(HasSubstr(nvrtc_for(90).path().parent_path())));
}

/// The search runs once in a process, so these tests run in a new one, which is told where the usual NVRTC is.
class NvrtcSearchDeathTest : public testing::Test {
 protected:
  static constexpr const char* variable = "CHANWISE_TEST_NVRTC";

  NvrtcSearchDeathTest() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }

  /// Adds a folder that is absent and one that has NVRTC, and reports which copy the search takes.
  [[noreturn]] void search_with_added_folder() const {
    {
      const ScratchFolder folder;
      fs::create_symlink(usual, folder.path() / usual.filename());
      add_library_folder(folder.path() / "absent");
      add_library_folder(folder.path());
      std::cerr << (nvrtc_for(90).path().parent_path() == folder.path() ? "took the added copy" : "took another copy");
    }
    std::exit(0);
  }

  fs::path usual = environment(variable) ? fs::path(environment(variable).value_or("")) : nvrtc_for(90).path();
  ScopedVariable for_the_new_process{variable, usual};
};

TEST_F(NvrtcSearchDeathTest, AnAddedFolderComesBeforeTheSystems) {
  EXPECT_EXIT(search_with_added_folder(), testing::ExitedWithCode(0), "took the added copy");
}

TEST_F(NvrtcSearchDeathTest, ALoadedCopyComesFirst) {
  const SharedLibrary loaded_by_a_framework = SharedLibrary::load(usual);
  EXPECT_EXIT(search_with_added_folder(), testing::ExitedWithCode(0), "took another copy");
}

}  // namespace
}  // namespace chanwise::cuda
