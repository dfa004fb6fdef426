// Turns a Kernel into machine code with NVRTC or hipRTC. Needs neither a GPU nor a driver.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "runtime/gpu.h"
#include "runtime/kernel_cache.h"
#include "runtime/launch.h"
#include "runtime/rtc.h"

namespace chanwise::gpu {

/// If there is none, a CannotCompile says what to install.
const Rtc& compiler_for(const Gpu& gpu);

/// Compiles for the card's architecture, without the disk cache.
Compiled compile(const Kernel& kernel, const Gpu& gpu);

/// The same for a text that is not embedded, though it may include embedded files.
Compiled compile_source(const std::string& source, std::string_view entry, const Gpu& gpu);

/// The code from the disk cache, or else compiled and stored there. Precompiled code needs no compiler.
std::string cached_code(const Kernel& kernel, const Gpu& gpu, KernelCache& cache = user_kernel_cache());

/// The same from the user's cache, once for the process, which keeps it. It waits for a compile that is under way.
const std::string& code_of(const Kernel& kernel, const Gpu& gpu);

/// How many times this thread has called `code_of`, as it does when a kernel is first loaded.
int kernels_loaded();

/// Has background threads start on `code_of` for the kernels that are new. A failure is left for a later call to meet.
/// `gpu` must last.
void compile_ahead(std::span<const Launch> launches, const Gpu& gpu);

/// Stores the code so that it is found without a compiler, and returns whether it is new. A failing disk is an error.
bool precompile(const Kernel& kernel, const Gpu& gpu, KernelCache& cache);

}  // namespace chanwise::gpu
