#include "runtime/cuda/compiler.h"

#include <charconv>
#include <chrono>
#include <iomanip>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "runtime/cards.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/environment.h"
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

/// Without NVRTC its release is unknown. The major version stays, because it decides which drivers load the cubin.
std::string precompiled_key(const std::string& source, int architecture, int nvrtc_major) {
  return "precompiled by NVRTC " + std::to_string(nvrtc_major) +
         (imitated_card() != nullptr ? " for compute_" : " for sm_") + std::to_string(architecture) + '\0' +
         with_included_texts(source);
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
      .serialises = report.find("instructions are serialized") != std::string::npos,
      .seconds = elapsed.count(),
  };
}

Compiled compile(const Kernel& kernel, int architecture) {
  return compile_source(translation_unit(kernel), kernel.entry, architecture);
}

std::string cached_cubin(const Kernel& kernel, int architecture, KernelCache& cache) {
  const std::string source = translation_unit(kernel);
  for (int major = newest_usable_major(); major >= oldest_nvrtc_major; --major) {
    if (auto cubin = cache.find(precompiled_key(source, architecture, major))) return std::move(*cubin);
  }
  const std::string key = nvrtc_for(architecture).cache_key(source, architecture);
  if (auto cubin = cache.find(key)) return std::move(*cubin);
  if (is_switched_on("CHANWISE_NO_COMPILE")) {
    throw CannotCompile("the kernel " + std::string(kernel.entry) + " for sm_" + std::to_string(architecture) +
                        " is not in the cache, and CHANWISE_NO_COMPILE forbids compiling it.");
  }

  // Return these very bytes. A network file system may go on denying for a while that the new entry exists.
  std::string cubin = compile(kernel, architecture).cubin;
  cache.store(key, cubin);
  return cubin;
}

bool precompile(const Kernel& kernel, int architecture, KernelCache& cache) {
  const std::string key = precompiled_key(translation_unit(kernel), architecture, nvrtc_for(architecture).major());
  if (cache.find(key)) return false;
  if (const auto fault = cache.try_store(key, compile(kernel, architecture).cubin)) {
    throw std::runtime_error("cannot store compiled kernels (" + *fault + ")");
  }
  return true;
}

}  // namespace chanwise::cuda
