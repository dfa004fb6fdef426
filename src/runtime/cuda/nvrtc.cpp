#include "runtime/cuda/nvrtc.h"

#include <algorithm>
#include <memory>
#include <system_error>
#include <utility>

#include "chanwise/error.h"
#include "runtime/cards.h"
#include "runtime/sources.h"

// A function of `library_`, with the type that nvrtc.h gives it. Looking it up costs nothing beside a compile.
#define NVRTC(name) library_.function<decltype(name)>(#name)

namespace chanwise::cuda {

Nvrtc::Nvrtc(SharedLibrary library) : library_(std::move(library)) {
  check(NVRTC(nvrtcVersion)(&major_, &minor_));

  // NVRTC does not tell its patch level, but the size of its file sets patches apart.
  std::error_code ignored;
  file_bytes_ = std::filesystem::file_size(path(), ignored);

  // NVRTC opens this by its bare name, and some wheels' copies do not look in their own folder. Loading it first makes
  // the name known. If it is not there, NVRTC may yet find it elsewhere, and says so if it does not.
  builtins_ = SharedLibrary::load(path().replace_filename("libnvrtc-builtins.so." + version()));
}

std::string Nvrtc::version() const { return std::to_string(major_) + '.' + std::to_string(minor_); }

bool Nvrtc::knows(int architecture) const {
  int count = 0;
  check(NVRTC(nvrtcGetNumSupportedArchs)(&count));
  std::vector<int> architectures(count);
  check(NVRTC(nvrtcGetSupportedArchs)(architectures.data()));
  return std::ranges::find(architectures, architecture) != architectures.end();
}

Nvrtc::Output Nvrtc::compile(const std::string& source, int architecture) const {
  std::vector<const char*> texts;
  std::vector<const char*> paths;
  for (const SourceFile& file : included_sources(source)) {
    texts.push_back(file.text.data());
    paths.push_back(file.path.data());
  }
  nvrtcProgram program = nullptr;
  check(NVRTC(nvrtcCreateProgram)(&program, source.c_str(), "kernel.cu", static_cast<int>(texts.size()), texts.data(),
                                  paths.data()));
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&program, NVRTC(nvrtcDestroyProgram));

  const std::vector<std::string> words = options(architecture);
  std::vector<const char*> arguments(words.size());
  std::ranges::transform(words, arguments.begin(), &std::string::c_str);
  const nvrtcResult result = NVRTC(nvrtcCompileProgram)(program, static_cast<int>(arguments.size()), arguments.data());

  const auto fetch = [&](auto get_size, auto get_bytes) {
    std::size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get_bytes(program, bytes.data()));
    return bytes;
  };
  std::string report = fetch(NVRTC(nvrtcGetProgramLogSize), NVRTC(nvrtcGetProgramLog));
  std::erase(report, '\0');
  if (result != NVRTC_SUCCESS) {
    throw DeviceError("NVRTC " + version() + " (" + path().string() + ") failed with " +
                      NVRTC(nvrtcGetErrorString)(result) + " for sm_" + std::to_string(architecture) + ":\n" + report +
                      "\nThe source was:\n" + source);
  }
  if (imitated_card() != nullptr) return {.cubin = fetch(NVRTC(nvrtcGetPTXSize), NVRTC(nvrtcGetPTX))};
  return {.cubin = fetch(NVRTC(nvrtcGetCUBINSize), NVRTC(nvrtcGetCUBIN)), .report = std::move(report)};
}

std::string Nvrtc::cache_key(const std::string& source, int architecture) const {
  std::string key;
  const auto add = [&](std::string_view part) { key.append(part).push_back('\0'); };
  add("NVRTC " + version() + ' ' + std::to_string(file_bytes_));
  for (const std::string& option : options(architecture)) add(option);
  return key + with_included_texts(source);
}

std::vector<std::string> Nvrtc::options(int architecture) const {
  const std::string number = std::to_string(architecture);
  std::vector<std::string> options{
      // The suffix allows Hopper's own instructions.
      "--gpu-architecture=" +
          (imitated_card() != nullptr ? "compute_" + number : "sm_" + number + (architecture == 90 ? "a" : "")),
      "--std=c++20",
      "--device-as-default-execution-space",  // Headers that planners share with kernels need no annotations.
      "--no-source-include",                  // A file in the working directory must not stand in for an embedded one.
      "--ptxas-options=--verbose",
  };
  const std::pair version(major_, minor_);
  // Leaves out textures and the device runtime, whose declarations take time to parse.
  if (version >= std::pair(12, 4)) options.emplace_back("--minimal");
  // NVRTC's own cache would hold a second copy of each kernel, and its hits come without the assembler's report.
  if (version >= std::pair(12, 9)) options.emplace_back("--no-cache");
  return options;
}

void Nvrtc::check(nvrtcResult result) const {
  if (result != NVRTC_SUCCESS) throw DeviceError(path().string() + " failed: " + NVRTC(nvrtcGetErrorString)(result));
}

}  // namespace chanwise::cuda
