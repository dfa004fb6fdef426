// One copy of NVRTC, and the search for a copy that suits the driver and the card.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "runtime/rtc.h"

namespace chanwise::cuda {

class Nvrtc final : public Rtc {
 public:
  /// `architecture` is 90 for sm_90.
  Nvrtc(SharedLibrary library, int architecture);

  [[nodiscard]] bool knows_architecture() const;
  [[nodiscard]] Compiled compile(const std::string& source, std::string_view entry) const override;

 private:
  [[nodiscard]] std::vector<std::string> options() const override;

  int architecture_;
  SharedLibrary builtins_;
};

inline constexpr int oldest_nvrtc_major = 12;

/// The newest major version of NVRTC whose output the driver, if there is one, can load.
int newest_usable_major();

/// The first copy, in the order that docs/runtime.md gives, that knows the architecture and whose output the driver,
/// if there is one, can load. If there is none, a CannotCompile says what to install.
const Nvrtc& nvrtc_for(int architecture);

}  // namespace chanwise::cuda
