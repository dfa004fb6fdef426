#include "runtime/hip/hiprtc.h"

#include <charconv>
#include <string_view>
#include <utility>
#include <vector>

#include "runtime/hip/driver.h"
#include "runtime/once_map.h"

namespace chanwise::hip {
namespace {

/// The number after the first `label` in the part of the report that is about `entry`, or 0 if there is none.
int reported(std::string_view report, std::string_view entry, std::string_view label) {
  const auto at = report.find(label, report.find("Function Name: " + std::string(entry) + ' '));
  int number = 0;
  if (at != std::string_view::npos) std::from_chars(&report[at] + label.size(), &report.back(), number);
  return number;
}

class Hiprtc final : public Rtc {
 public:
  Hiprtc(SharedLibrary library, std::string architecture)
      : Rtc(std::move(library), "hipRTC", std::move(architecture)) {}

  [[nodiscard]] Compiled compile(const std::string& source, std::string_view entry) const override {
    auto [code, report] = run(source, "Code");
    return {.code = std::move(code),
            .registers = reported(report, entry, " VGPRs: "),
            .stack_bytes = reported(report, entry, " ScratchSize [bytes/lane]: "),
            .spill_bytes = 2 * 4 * reported(report, entry, " VGPRs Spill: ")};
  }

 private:
  [[nodiscard]] std::vector<std::string> options() const override {
    return {
        "--offload-arch=" + target(),
        "-std=c++20",
        "-O3",
        "-fno-strict-aliasing",     // Kernels write shared memory as one type and read it as another.
        "-mcode-object-version=5",  // Every HIP from 6 on loads it.
        // As hipcc does. A call would pass a large kernel's sums through memory.
        "-mllvm",
        "-amdgpu-early-inline-all=true",
        "-mllvm",
        "-amdgpu-function-calls=false",
        "-Rpass-analysis=kernel-resource-usage",
    };
  }
};

}  // namespace

const Rtc& hiprtc_for(const std::string& architecture) {
  // Never destroyed: that would unload hipRTC under a thread that is still compiling when the process exits.
  static auto& found = *new OnceMap<std::string, Hiprtc>;
  return found.get(architecture, [&] {
    auto [library, obstacle] = find_library("libhiprtc");
    if (!library) {
      throw CannotCompile("no hipRTC, AMD's run-time compiler, was found for " + architecture + obstacle +
                          ". Install ROCm 6 or newer or a ROCm build of PyTorch, or set ROCM_PATH to where it is.");
    }
    return Hiprtc(std::move(library), architecture);
  });
}

}  // namespace chanwise::hip
