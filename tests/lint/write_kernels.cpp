// Writes sample translation units of every kernel into a folder, for clang-tidy. A kernel's source compiles only after
// the constants that its planner chooses, so this asks the planners.
#include <array>
#include <exception>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <set>
#include <stdexcept>
#include <string>

#include "emulator/card.h"
#include "ops/norm/steps.h"
#include "plan/choice.h"
#include "runtime/sources.h"

namespace chanwise {
namespace {

constexpr std::array problems{
    "depthwise input=16x32x28x28 filter=13x13 padding=6 bias=yes dtype=float16",
    "depthwise input=16x32x28x28 filter=7x7 stride=2 padding=3 dtype=bfloat16 layout=last pass=grad_input",
    "depthwise input=64x8x56x56 filter=5x5 padding=2 bias=yes dtype=bfloat16 pass=grad_weight",
    "depthwise input=2x3x9 filter=3 padding=1 padding_mode=reflect bias=full residual=yes activation=hswish",
    "depthwise input=8x32x28x28 filter=3x3 padding=1 residual=yes activation=relu dtype=float16 layout=last",
    "depthwise input=8x32x28x28 filter=21x21 padding=10 padding_mode=reflect",
    "depthwise input=8x32x9x28x28 filter=3x3x3 padding=1 bias=yes pass=grad_weight",
    "depthwise input=8x32x28x28 filter=3x3 padding=1 bias=yes dtype=float16 layout=last pass=backward",
    "depthwise input=8x32x28x28 filter=7x7 padding=3 bias=yes residual=yes activation=hswish dtype=int8",
    "causal input=2x64x999 filter=4 bias=yes activation=silu seq_idx=yes dtype=bfloat16",
    "causal input=2x64x999 filter=4 initial_states=yes dtype=bfloat16 weight.dtype=float32 pass=backward",
    "causal input=2x64x999 filter=4 final_states=yes layout=last",
    "causal input=1x64x999 filter=4 activation=silu sequences=3 dtype=float16 layout=last pass=backward",
    "causal_update input=8x64x1 filter=4 slots=4 cache_seqlens=yes rows=16 dtype=bfloat16",
    "depthwise input=8x32x28x28 filter=5x5 padding=2 labels=uint8",
    "correlation input=4x64x48x64 patch=21 patch_dilation=2 dtype=float16",
    "correlation input=4x60x48x64 patch=5 window=3 dtype=bfloat16 layout=last pass=backward",
    "sliding_window input=8x32x28x28 window=3 dtype=float16",
    "pad input=8x32x28x28 padding=0x0x1x1 mode=reflect pass=backward",
    "local_share input=8x64x12x12 outputs=64 filter=3 tiles=3 stride=2 padding=1 layout=last pass=grad_input",
    "fused_wgrad input=8x64x28x28 outputs=64 filter=3 padding=1 beta=1 dtype=float16 layout=last",
};

/// The translation units that the problems lead to, by the file that they include.
std::map<std::string_view, std::set<std::string>> samples() {
  std::map<std::string_view, std::set<std::string>> units;
  for (const char* line : problems) {
    for (const Offer& offer : offers_for(parse_problem(line), &testing::h100, {})) {
      const auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
      if (schedules == nullptr) continue;
      for (const Launch& launch : schedules->front().launches) {
        units[launch.kernel.file].insert(translation_unit(launch.kernel));
      }
    }
  }
  for (const Schedule& step : {norm::plan_affine({}, DType::float16), norm::plan_correction({}, DType::float16, 16)}) {
    const Kernel& kernel = step.launches.front().kernel;
    units[kernel.file].insert(translation_unit(kernel));
  }
  return units;
}

void write_samples(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  auto units = samples();
  int count = 0;
  for (const SourceFile& file : embedded_sources()) {
    if (!file.path.ends_with(".cu")) continue;
    if (!units.contains(file.path)) {
      throw std::logic_error("no problem in " __FILE__ " reaches " + std::string(file.path) + "; add one");
    }
    for (const std::string& unit : units[file.path]) std::ofstream(folder / (std::to_string(count++) + ".cpp")) << unit;
  }
}

}  // namespace
}  // namespace chanwise

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: chanwise_write_kernels FOLDER");
  chanwise::write_samples(argv[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
