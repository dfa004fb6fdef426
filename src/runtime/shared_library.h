// A library that is loaded at run time, so that chanwise builds, imports and runs on the CPU without it.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace chanwise {

class SharedLibrary {
 public:
  SharedLibrary() = default;

  /// Loads a path, or a bare name from the loader's path.
  static SharedLibrary load(const std::string& name);
  /// Finds a library that the process has loaded already.
  static SharedLibrary loaded(const std::string& name);

  /// Whether it was found. The other members need that.
  explicit operator bool() const { return handle_ != nullptr; }

  [[nodiscard]] std::filesystem::path path() const;

  [[nodiscard]] bool has(const char* name) const;

  /// A missing function is a DeviceError.
  template <class Signature>
  [[nodiscard]] Signature* function(const char* name) const {
    return reinterpret_cast<Signature*>(address_of(name));
  }

  /// Makes the library's own calls of a function that it imports go to `replacement`, for the rest of the process.
  void redirect(std::string_view name, void* replacement) const;

 private:
  struct Close {
    void operator()(void* handle) const;
  };

  explicit SharedLibrary(void* handle) : handle_(handle) {}
  [[nodiscard]] void* address_of(const char* name) const;

  std::unique_ptr<void, Close> handle_;
};

}  // namespace chanwise
