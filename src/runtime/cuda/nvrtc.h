// One copy of NVRTC, and the search for a copy that suits the driver and the card.
#pragma once

#include <nvrtc.h>

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "runtime/shared_library.h"

namespace chanwise::cuda {

class Nvrtc {
 public:
  struct Output {
    std::string cubin;
    std::string report;  // the assembler's, on registers and spills
  };

  explicit Nvrtc(SharedLibrary library);

  [[nodiscard]] std::filesystem::path path() const { return library_.path(); }
  [[nodiscard]] int major() const { return major_; }
  /// Such as "13.0".
  [[nodiscard]] std::string version() const;
  [[nodiscard]] bool knows(int architecture) const;

  /// `source` may include embedded files only. A failure is a DeviceError that holds the compiler's messages.
  [[nodiscard]] Output compile(const std::string& source, int architecture) const;

  /// All that decides what `compile` returns, and nothing that changes when an installation is moved.
  [[nodiscard]] std::string cache_key(const std::string& source, int architecture) const;

 private:
  [[nodiscard]] std::vector<std::string> options(int architecture) const;
  void check(nvrtcResult result) const;

  SharedLibrary library_;
  SharedLibrary builtins_;
  int major_ = 0;
  int minor_ = 0;
  std::uintmax_t file_bytes_ = 0;
};

inline constexpr int oldest_nvrtc_major = 12;

/// The newest major version of NVRTC whose output the driver, if there is one, can load.
int newest_usable_major();

/// The first copy, in the order that docs/runtime.md gives, that knows the architecture and whose output the driver,
/// if there is one, can load. If there is none, a CannotCompile says what to install.
const Nvrtc& nvrtc_for(int architecture);

}  // namespace chanwise::cuda
