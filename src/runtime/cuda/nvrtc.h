// One copy of NVRTC, and the search for a copy that suits the driver and the card.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/rtc.h"

namespace chanwise::cuda {

/// The card's architecture if it is among those that a compiler knows, else the newest whose code the card runs, or 0.
int closest_architecture(int card, std::span<const int> known);

class Nvrtc final : public Rtc {
 public:
  /// `architecture` is 90 for sm_90.
  Nvrtc(SharedLibrary library, int architecture);

  /// The `closest_architecture` that this copy knows.
  [[nodiscard]] int compiles_for() const { return known_; }
  [[nodiscard]] Compiled compile(const std::string& source, std::string_view entry) const override;

 private:
  [[nodiscard]] std::vector<std::string> options() const override;
  [[nodiscard]] bool gives_ptx() const;

  int architecture_;
  int known_ = 0;
  SharedLibrary builtins_;
};

inline constexpr int oldest_nvrtc_major = 12;

/// The newest major version of NVRTC whose output the driver, if there is one, can load.
int newest_usable_major();

/// The first copy, in the order that docs/deploy/runtime.md gives, that knows the architecture and whose output the
/// driver, if there is one, can load. Failing that, the one that comes closest. Else a CannotCompile says what to
/// install.
const Nvrtc& nvrtc_for(int architecture);

}  // namespace chanwise::cuda
