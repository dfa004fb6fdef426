// What AMD cards run: emulated at both sizes of wavefront, and compiled with hipRTC.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <map>
#include <set>
#include <string>

#include "device/amd/twins.h"
#include "emulator/emulator.h"
#include "emulator/samples.h"
#include "emulator/wavefront.h"
#include "harness.h"
#include "runtime/cards.h"
#include "runtime/environment.h"
#include "runtime/gpu/compiler.h"
#include "runtime/hip/matrix_probe.h"
#include "runtime/matrix_cores.h"
#include "runtime/sources.h"

namespace chanwise::testing {
namespace {

struct Row {
  const char* algorithm;
  const char* line;
};

// The causal kernels have a table of their own, which runs at both sizes too.
constexpr Row rows[] = {
    {"general", "depthwise input=2x3x9x11 filter=3x4 padding=1 bias=yes activation=silu dtype=bfloat16"},
    {"general", "depthwise input=3x2x19x23 filter=3x2 bias=yes dtype=float64 pass=grad_weight"},
    {"direct", "depthwise input=2x24x9x13 filter=3x3 padding=1 bias=yes dtype=float16 layout=last"},
    {"direct", "depthwise input=2x3x23x25 filter=15x15 padding=7"},
    {"direct", "depthwise input=9x5x19x23 filter=5x5 padding=2 bias=yes pass=grad_weight"},
    {"direct", "depthwise input=4x24x9x13 filter=3x3 padding=1 bias=yes dtype=bfloat16 layout=last pass=backward"},
    {"direct", "depthwise input=2x8x9x12 filter=3x3 padding=1 bias=yes activation=relu output_scale=4 dtype=int8"},
    {"streaming", "depthwise input=3x4x1999 filter=4 padding=3 bias=yes dtype=float16 pass=grad_weight"},
    {"block_fused", "depthwise_block input=3x6x99 filter=15 padding=7 gate_before=sigmoid after=silu pass=backward"},
    {"general", "correlation input=1x5x7x9 patch=3"},
    {"direct", "correlation input=1x19x12x17 patch=5 dtype=float16"},
    {"direct", "correlation input=1x19x12x17 patch=5 layout=last pass=backward"},
    {"lookup_direct", "lookup input=1x8x7x9 levels=2 radius=1 grad_first=yes grad_pyramid=yes grad_coords=yes"},
    {"gather", "sliding_window input=2x5x9x12 window=3 padding=1 dtype=float16"},
    {"gather", "pad input=2x3x7x9 padding=0x0x2x3 mode=reflect pass=backward"},
    {"general", "local_share input=2x10x9x9 outputs=6 filter=3 tiles=2 groups=2 stride=2"},
    {"direct", "local_share input=5x24x6x12 outputs=40 filter=3 tiles=2x3 padding=1 layout=last"},
    {"direct", "quantized_conv input=2x24x5x7 outputs=40 filter=3 padding=1 affine=yes dtype=int8 layout=last"},
    {"direct", "fused_wgrad input=3x24x9x11 outputs=40 filter=3 padding=1 layout=last"},
};

class EmulatedAmd : public ::testing::TestWithParam<Row> {};

TEST_P(EmulatedAmd, MatchesTheReferenceAtBothSizesOfWavefront) {
  const Problem problem = parse_problem(GetParam().line);
  for (const Executor executor : {Executor::amd_wave32, Executor::amd_wave64}) {
    if (const auto* depthwise = std::get_if<Depthwise>(&problem)) {
      check_schedules(*depthwise, GetParam().algorithm, executor, 0);
    } else {
      check_schedules(problem, GetParam().algorithm, executor, 0);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Emulated, EmulatedAmd, ::testing::ValuesIn(rows));

const Gpu& card_named(const char* name) { return *std::ranges::find(known_cards(), name, &Gpu::name); }

class EmulatedMatrixProbe : public ::testing::Test {
 protected:
  using Place = emulator::MatrixLayout::Place;

  void TearDown() override { layout_ = {}; }

  static Gpu probed(const char* name) {
    return hip::probed(card_named(name), [](const Launch& launch, hip::ProbeVerdicts& verdicts) {
      const emulator::Buffer buffer{verdicts.data(), sizeof verdicts, true};
      emulator::run(launch, {verdicts.data()}, nullptr, {&buffer, 1}, emulator::Target::amd_wave64);
    });
  }

  static std::string_view algorithm_on(const Gpu& gpu) {
    const char* line = "fused_wgrad input=128x128x28x28 outputs=128 filter=3 padding=1 dtype=bfloat16 layout=last";
    return choose(parse_problem(line), &gpu, {}).algorithm;
  }

  emulator::MatrixLayout& layout_ = emulator::matrix_layout();
};

TEST_F(EmulatedMatrixProbe, PassesWithTheDocumentedLayout) {
  EXPECT_EQ(algorithm_on(probed("mi250")), "gemm");
  EXPECT_EQ(algorithm_on(probed("mi300x")), "gemm");
}

TEST_F(EmulatedMatrixProbe, AWrongLayoutGivesOneWarningAndDirect) {
  const emulator::MatrixLayout wrong[] = {
      {.sum = [](int row, int column) { return Place{16 * (column / 4) + row, column % 4}; }},
      {.sum = [](int row, int column) { return Place{16 * (row % 4) + column, row / 4}; }},
      {.b = [](int column, int k, int /*items*/) { return Place{16 * (k % 4) + column, k / 4}; }},
      // These two affect one dtype each.
      {.b = [](int column, int k,
               int items) { return Place{16 * (k / items) + column, (k ^ (items / 8 * 4)) % items}; }},
      {.flushes_subnormals = true},
  };
  ::testing::internal::CaptureStderr();
  for (const emulator::MatrixLayout& layout : wrong) {
    layout_ = layout;
    EXPECT_EQ(algorithm_on(probed("mi300x")), "direct") << &layout - wrong;
  }
  const std::string said = ::testing::internal::GetCapturedStderr();
  EXPECT_THAT(said, ::testing::HasSubstr("disagreed with ordinary arithmetic"));
  EXPECT_EQ(std::ranges::count(said, '\n'), 1) << said;
}

TEST_F(EmulatedMatrixProbe, ACardThatFlushesSubnormalsTakesNoFloat16) {
  layout_.flushes_subnormals = true;
  const Gpu gpu = probed("mi250");
  EXPECT_TRUE(multiplies_matrices_of(DType::bfloat16, gpu));
  EXPECT_FALSE(multiplies_matrices_of(DType::float16, gpu));
}

// An instruction starts at a whole word, and a matrix product's has 0x1a7 in its top nine bits and then its opcode.
bool holds_matrix_instruction(const std::string& code) {
  const std::set<u32> opcodes{0x4d, 0x61, 0x67, 0x55, 0x57};
  for (std::size_t at = 0; at + sizeof(u32) <= code.size(); at += sizeof(u32)) {
    u32 word = 0;
    std::memcpy(&word, &code[at], sizeof word);
    if (word >> 23 == 0x1a7 && opcodes.contains(word >> 16 & 0x7f)) return true;
  }
  return false;
}

class AmdCard : public ::testing::TestWithParam<const char*> {
 protected:
  /// The first launch that reaches each entry point, with twin lanes and without. Every schedule on the way must fit
  /// the card.
  [[nodiscard]] auto samples() const {
    std::map<std::pair<std::string_view, bool>, Launch> launches;
    const auto add = [&](const Schedule& schedule) {
      for (const Launch& launch : schedule.launches) {
        EXPECT_LE(launch.shared_bytes, 64 << 10) << launch.kernel.entry;
        EXPECT_LE(launch.threads, has_twin_lanes(launch.kernel) ? most_twinned_threads : 1024) << launch.kernel.entry;
        launches.emplace(std::pair(launch.kernel.entry, has_twin_lanes(launch.kernel)), launch);
      }
    };
    for (const char* line : sample_problems) {
      for (const Offer& offer : offers_for(parse_problem(line), &gpu_, {.allow_split = true}, SIZE_MAX)) {
        if (const auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict)) {
          std::ranges::for_each(*schedules, add);
        }
      }
    }
    add({.launches = sample_steps()});
    if (has_matrix_cores(gpu_)) add({.launches = {hip::matrix_probe(gpu_)}});
    return launches;
  }

  const Gpu& gpu_ = card_named(GetParam());
};

TEST_P(AmdCard, GetsEveryKernelThatItHasTheInstructionsFor) {
  std::set<std::string_view> reached;
  for (const auto& [entry, launch] : samples()) reached.insert(launch.kernel.file);
  for (const SourceFile& file : embedded_sources()) {
    if (!file.path.ends_with(".cu")) continue;
    const bool multiplies_matrices =
        file.path.find("banded") != std::string_view::npos || file.path.ends_with("probe.cu");
    // The pipeline needs more shared memory than these cards have, and the others Hopper's instructions.
    const bool is_banded =
        file.path.starts_with("ops/depthwise/banded/") &&
        std::ranges::none_of(std::array{"/pipeline/", "/planes/", "/warpgroup/", "/gram/"},
                             [&](const char* folder) { return file.path.find(folder) != std::string_view::npos; });
    const bool on_matrix_cores = has_matrix_cores(gpu_) && (file.path.ends_with("probe.cu") || is_banded);
    EXPECT_EQ(reached.contains(file.path), !multiplies_matrices || on_matrix_cores) << file.path;
  }
}

TEST_P(AmdCard, HiprtcCompilesASampleOfEach) {
  if (!environment("ROCM_PATH")) GTEST_SKIP() << "needs ROCM_PATH, which `make test-hip` sets";
  const auto expect_code = [&](const Kernel& kernel) {
    const Compiled compiled = gpu::compile(kernel, gpu_);
    EXPECT_GT(compiled.registers, 0) << kernel.entry;
    EXPECT_NE(compiled.code.find(gpu_.target()), std::string::npos) << kernel.entry;
    EXPECT_EQ(compiled.spill_bytes, 0) << kernel.entry;
    EXPECT_EQ(holds_matrix_instruction(compiled.code), has_twin_lanes(kernel)) << kernel.entry;
  };
  for (const auto& [entry, launch] : samples()) expect_code(launch.kernel);

  // Types and forms that the first sample of their kernel does not have.
  for (const char* line : {"depthwise input=8x32x28x28 filter=3x3 padding=1 activation=hswish dtype=int8",
                           "depthwise input=8x32x28x28 filter=3x3 padding=1 activation=silu dtype=float64",
                           "depthwise input=8x32x28x28 filter=3x3 padding=1 labels=uint8 dtype=bfloat16"}) {
    expect_code(choose(parse_problem(line), &gpu_, {.algorithm = "direct"}).schedule.launches.front().kernel);
  }
}

TEST_P(AmdCard, HiprtcGivesCommonLayersMatrixInstructionsWithoutSpills) {
  if (!environment("ROCM_PATH")) GTEST_SKIP() << "needs ROCM_PATH, which `make test-hip` sets";
  if (!has_matrix_cores(gpu_)) return;
  const auto expect_matrices = [&](const char* line, const Options& options) {
    const Schedule schedule = choose(parse_problem(line), &gpu_, options).schedule;
    const Compiled compiled = gpu::compile(schedule.launches.front().kernel, gpu_);
    EXPECT_TRUE(holds_matrix_instruction(compiled.code)) << line;
    EXPECT_EQ(compiled.spill_bytes, 0) << line;
    EXPECT_LT(compiled.stack_bytes, 256) << line;  // a few small arrays, but no sums or parameters
  };
  for (const char* line : {
           "depthwise input=64x128x56x56 filter=31x31 padding=15 dtype=bfloat16",
           "depthwise input=64x128x56x56 filter=31x31 padding=15 dtype=bfloat16 pass=grad_weight",
           "depthwise input=64x256x28x28 filter=29x29 padding=14 dtype=int8",
           "local_share input=64x128x24x24 outputs=128 filter=3 padding=1 tiles=3 dtype=bfloat16 layout=last",
           "local_share input=64x128x24x24 outputs=128 filter=3 padding=1 tiles=3 layout=last pass=grad_input",
           "fused_wgrad input=128x128x28x28 outputs=128 filter=3 padding=1 dtype=bfloat16 layout=last",
       }) {
    expect_matrices(line, {.allow_split = true});
  }
  // On planes this small, `direct` is estimated to be about as fast.
  expect_matrices("depthwise input=64x512x14x14 filter=27x27 padding=13 dtype=bfloat16 layout=last pass=grad_weight",
                  {.algorithm = "banded"});
}

INSTANTIATE_TEST_SUITE_P(KernelBudget, AmdCard, ::testing::Values("mi250", "mi300x", "rx7900"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace chanwise::testing
