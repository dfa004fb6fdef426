// What NVRTC and hipRTC have in common. Their calls differ only in their names.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "chanwise/error.h"
#include "runtime/shared_library.h"

namespace chanwise {

/// There is no compiler for the card, or CHANWISE_NO_COMPILE forbids its use.
class CannotCompile : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

struct Compiled {
  std::string code;
  int registers = 0;        // per thread
  int stack_bytes = 0;      // per thread
  int spill_bytes = 0;      // stores and loads together
  bool serialises = false;  // whether asynchronous matrix products were made to wait for each other
  double seconds = 0;
};

/// One copy of a run-time compiler, set up for one architecture.
class Rtc {
 public:
  Rtc(Rtc&&) = default;
  virtual ~Rtc() = default;

  [[nodiscard]] std::filesystem::path path() const { return library_.path(); }
  [[nodiscard]] int major() const { return major_; }
  /// Such as "13.0".
  [[nodiscard]] std::string version() const;

  /// `source` may include embedded files only. A failure is a DeviceError that holds the compiler's messages.
  [[nodiscard]] virtual Compiled compile(const std::string& source, std::string_view entry) const = 0;

  /// All that decides what `compile` returns, and nothing that changes when an installation is moved.
  [[nodiscard]] std::string cache_key(const std::string& source) const;

 protected:
  struct Output {
    std::string code;
    std::string report;
  };

  Rtc(SharedLibrary library, std::string name, std::string target);

  [[nodiscard]] virtual std::vector<std::string> options() const = 0;

  /// `product` names the pair of calls that fetch the code: "CUBIN" stands for GetCUBINSize and GetCUBIN.
  [[nodiscard]] Output run(const std::string& source, const std::string& product) const;

  /// Calls the function of this name after its prefix. Looking it up costs nothing beside a compile.
  template <class... Arguments>
  void call(const std::string& name, Arguments... arguments) const {
    if (const int result = function<int(Arguments...)>(name)(arguments...); result != 0) {
      throw DeviceError(path().string() + " failed: " + error_name(result));
    }
  }

  [[nodiscard]] int minor() const { return minor_; }
  [[nodiscard]] const std::string& target() const { return target_; }

 private:
  template <class Signature>
  [[nodiscard]] Signature* function(const std::string& name) const {
    return library_.function<Signature>((prefix_ + name).c_str());
  }
  [[nodiscard]] std::string error_name(int result) const;

  SharedLibrary library_;
  std::string name_;
  std::string prefix_;
  std::string target_;
  int major_ = 0;
  int minor_ = 0;
  std::uintmax_t file_bytes_ = 0;
};

}  // namespace chanwise
