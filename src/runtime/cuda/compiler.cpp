#include "runtime/cuda/compiler.h"

#include <charconv>
#include <chrono>
#include <iomanip>
#include <sstream>
#include <string_view>
#include <utility>

#include "runtime/cuda/nvrtc.h"
#include "runtime/log.h"
#include "runtime/sources.h"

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

}  // namespace

Compiled compile_source(const std::string& source, std::string_view entry, int architecture) {
  const Nvrtc& nvrtc = nvrtc_for(architecture);
  const auto start = std::chrono::steady_clock::now();
  auto [cubin, report] = nvrtc.compile(source, architecture);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

  std::ostringstream line;
  line << "compiled " << entry << " in " << std::fixed << std::setprecision(2) << elapsed.count() << " s";
  log(line.str());

  return {
      .cubin = std::move(cubin),
      .registers = reported(report, entry, " registers"),
      .stack_bytes = reported(report, entry, " bytes stack frame"),
      .spill_bytes = reported(report, entry, " bytes spill stores") + reported(report, entry, " bytes spill loads"),
      .seconds = elapsed.count(),
  };
}

Compiled compile(const Kernel& kernel, int architecture) {
  return compile_source(translation_unit(kernel), kernel.entry, architecture);
}

std::string cached_cubin(const Kernel& kernel, int architecture, KernelCache& cache) {
  const std::string key = nvrtc_for(architecture).cache_key(translation_unit(kernel), architecture);
  if (auto cubin = cache.find(key)) return std::move(*cubin);

  // Return these very bytes. A network file system may go on denying for a while that the new entry exists.
  std::string cubin = compile(kernel, architecture).cubin;
  cache.store(key, cubin);
  return cubin;
}

}  // namespace chanwise::cuda
