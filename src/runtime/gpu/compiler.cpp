#include "runtime/gpu/compiler.h"

#include <chrono>
#include <iomanip>
#include <sstream>
#include <stdexcept>
#include <thread>
#include <utility>

#include "runtime/background.h"
#include "runtime/cards.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/environment.h"
#include "runtime/hip/hiprtc.h"
#include "runtime/log.h"
#include "runtime/matrix_cores.h"
#include "runtime/once_map.h"
#include "runtime/sources.h"

namespace chanwise::gpu {
namespace {

/// Without a compiler its release is unknown. NVRTC's major version stays, because it decides which drivers load the
/// cubin. Every hipRTC is asked for the same format.
std::string precompiled_key(const std::string& source, const Gpu& gpu, int nvrtc_major) {
  const std::string maker = gpu.is_amd() ? "hipRTC" : "NVRTC " + std::to_string(nvrtc_major);
  const bool is_ptx = !gpu.is_amd() && imitated_card() != nullptr;
  return "precompiled by " + maker + " for " + (is_ptx ? "compute_" + std::to_string(gpu.architecture) : gpu.target()) +
         '\0' + with_included_texts(source);
}

std::optional<std::string> find_precompiled(const std::string& source, const Gpu& gpu, const KernelCache& cache) {
  if (gpu.is_amd()) return cache.find(precompiled_key(source, gpu, 0));
  for (int major = cuda::newest_usable_major(); major >= cuda::oldest_nvrtc_major; --major) {
    if (auto code = cache.find(precompiled_key(source, gpu, major))) return code;
  }
  return std::nullopt;
}

std::string source_for(const Kernel& kernel, const Gpu& gpu) {
  if (!gpu.is_amd()) return translation_unit(kernel);
  return twin_lanes_macro(kernel) + "#include \"device/amd/dialect.cuh\"\n" + translation_unit(kernel);
}

// By target and identity.
OnceMap<std::string, std::string>& codes() {
  static auto& codes = *new OnceMap<std::string, std::string>;
  return codes;
}

thread_local int loads = 0;

}  // namespace

const Rtc& compiler_for(const Gpu& gpu) {
  if (gpu.is_amd()) return hip::hiprtc_for(gpu.amd_architecture);
  return cuda::nvrtc_for(gpu.architecture);
}

Compiled compile_source(const std::string& source, std::string_view entry, const Gpu& gpu) {
  const Rtc& compiler = compiler_for(gpu);
  const auto start = std::chrono::steady_clock::now();
  Compiled compiled = compiler.compile(source, entry);
  compiled.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();

  std::ostringstream line;
  line << "compiled " << entry << " in " << std::fixed << std::setprecision(2) << compiled.seconds << " s";
  log(line.str());
  return compiled;
}

Compiled compile(const Kernel& kernel, const Gpu& gpu) {
  return compile_source(source_for(kernel, gpu), kernel.entry, gpu);
}

std::string cached_code(const Kernel& kernel, const Gpu& gpu, KernelCache& cache) {
  const std::string source = source_for(kernel, gpu);
  if (auto code = find_precompiled(source, gpu, cache)) return std::move(*code);
  const std::string key = compiler_for(gpu).cache_key(source);
  if (auto code = cache.find(key)) return std::move(*code);
  if (is_switched_on("CHANWISE_NO_COMPILE")) {
    throw CannotCompile("the kernel " + std::string(kernel.entry) + " for " + gpu.target() +
                        " is not in the cache, and CHANWISE_NO_COMPILE forbids compiling it.");
  }

  // Return these very bytes. A network file system may go on denying for a while that the new entry exists.
  std::string code = compile(kernel, gpu).code;
  cache.store(key, code);
  return code;
}

const std::string& code_of(const Kernel& kernel, const Gpu& gpu) {
  ++loads;
  return codes().get(gpu.target() + identity(kernel), [&] { return cached_code(kernel, gpu); });
}

int kernels_loaded() { return loads; }

void compile_ahead(std::span<const Launch> launches, const Gpu& gpu) {
  for (const Launch& launch : launches) {
    if (launch.blocks > 0 && codes().announce(gpu.target() + identity(launch.kernel)))
      in_background([kernel = launch.kernel, &gpu] {
        // NVRTC parses one program at a time, and the caller is about to need that for the kernel that it waits for.
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        code_of(kernel, gpu);
      });
  }
}

bool precompile(const Kernel& kernel, const Gpu& gpu, KernelCache& cache) {
  const std::string key = precompiled_key(source_for(kernel, gpu), gpu, compiler_for(gpu).major());
  if (cache.find(key)) return false;
  if (const auto fault = cache.try_store(key, compile(kernel, gpu).code)) {
    throw std::runtime_error("cannot store compiled kernels (" + *fault + ")");
  }
  return true;
}

}  // namespace chanwise::gpu
