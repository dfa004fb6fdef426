#include "runtime/cuda/nvrtc.h"

#include <algorithm>
#include <charconv>
#include <csignal>
#include <utility>

#include "runtime/cards.h"

namespace chanwise::cuda {
namespace {

/// The number before the first `unit` in the part of the assembler's report that is about `entry`, or 0 if there is
/// none. That part reads "Function properties for ENTRY ... 8 bytes stack frame, ... Used 40 registers".
int reported(std::string_view report, std::string_view entry, std::string_view unit) {
  const auto end = report.find(unit, report.find("Function properties for " + std::string(entry) + '\n'));
  if (end == std::string_view::npos) return 0;
  int number = 0;
  std::from_chars(&report[report.rfind(' ', end - 1) + 1], &report[end], number);
  return number;
}

// While it parses, NVRTC puts a handler of its own on SIGINT and SIGTERM, which ends the process at once. The program's
// handlers would not run, and one that it set meanwhile would be lost. No option prevents that.
SharedLibrary without_signal_handlers(SharedLibrary nvrtc) {
  constexpr auto sets_nothing = +[](int /*number*/, sighandler_t /*handler*/) { return SIG_DFL; };
  nvrtc.redirect("signal", reinterpret_cast<void*>(sets_nothing));
  return nvrtc;
}

}  // namespace

int closest_architecture(int card, std::span<const int> known) {
  int closest = 0;
  for (const int one : known) {
    // Later cards do not run the code of a Tegra, such as sm_101, but all run that of a major version's first.
    if (one == card || (one < card && one % 10 == 0)) closest = std::max(closest, one);
  }
  return closest;
}

Nvrtc::Nvrtc(SharedLibrary library, int architecture)
    : Rtc(without_signal_handlers(std::move(library)), "NVRTC", "sm_" + std::to_string(architecture)),
      architecture_(architecture) {
  // NVRTC opens this by its bare name, and some wheels' copies do not look in their own folder. Loading it first makes
  // the name known. If it is not there, NVRTC may yet find it elsewhere, and says so if it does not.
  builtins_ = SharedLibrary::load(path().replace_filename("libnvrtc-builtins.so." + version()));

  int count = 0;
  call("GetNumSupportedArchs", &count);
  std::vector<int> architectures(count);
  call("GetSupportedArchs", architectures.data());
  known_ = closest_architecture(architecture, architectures);
}

// Machine code runs on the later cards of its major version. For any other, the driver compiles PTX.
bool Nvrtc::gives_ptx() const { return imitated_card() != nullptr || known_ / 10 != architecture_ / 10; }

Compiled Nvrtc::compile(const std::string& source, std::string_view entry) const {
  if (gives_ptx()) return {.code = run(source, "PTX").code};
  auto [cubin, report] = run(source, "CUBIN");
  return {
      .code = std::move(cubin),
      .registers = reported(report, entry, " registers"),
      .stack_bytes = reported(report, entry, " bytes stack frame"),
      .spill_bytes = reported(report, entry, " bytes spill stores") + reported(report, entry, " bytes spill loads"),
      .serialises = report.find("instructions are serialized") != std::string::npos,
  };
}

std::vector<std::string> Nvrtc::options() const {
  const std::string number = std::to_string(known_);
  std::vector<std::string> options{
      // The suffix allows Hopper's own instructions.
      "--gpu-architecture=" + (gives_ptx() ? "compute_" + number : "sm_" + number + (architecture_ == 90 ? "a" : "")),
      "--std=c++20",
      "--device-as-default-execution-space",  // Headers that planners share with kernels need no annotations.
      "--no-source-include",                  // A file in the working directory must not stand in for an embedded one.
      "--ptxas-options=--verbose",
  };
  const std::pair version(major(), minor());
  // Leaves out textures and the device runtime, whose declarations take time to parse.
  if (version >= std::pair(12, 4)) options.emplace_back("--minimal");
  // NVRTC's own cache would hold a second copy of each kernel, and its hits come without the assembler's report.
  if (version >= std::pair(12, 9)) options.emplace_back("--no-cache");
  return options;
}

}  // namespace chanwise::cuda
