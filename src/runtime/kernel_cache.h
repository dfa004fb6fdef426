// Compiled kernels on disk, shared between processes and machines. docs/deploy/runtime.md gives the format.
//
// Writers publish whole files by renaming, and readers check all that they read, so nobody takes a lock: locks hang on
// some network file systems, whereas a lost race only costs a compile. A failing disk is never an error.
#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace chanwise {

/// CHANWISE_CACHE_DIR, else chanwise/ in the user's cache folder. Empty for a user without a home.
std::filesystem::path cache_folder();

class KernelCache {
 public:
  /// Some thousands of kernels, where a network needs some tens.
  static constexpr std::uintmax_t default_limit_bytes = std::uintmax_t{256} << 20;

  /// Keeps its entries in kernels/ below `folder`, which the first `store` creates. With an empty path it keeps none.
  explicit KernelCache(const std::filesystem::path& folder, std::uintmax_t limit_bytes = default_limit_bytes);

  [[nodiscard]] bool is_empty() const;

  /// A damaged entry counts as absent.
  [[nodiscard]] std::optional<std::string> find(std::string_view key) const;

  /// Replaces any earlier entry. If it cannot, it warns once.
  void store(std::string_view key, std::string_view binary);

  /// The same, but returns the cause of a failure instead.
  std::optional<std::string> try_store(std::string_view key, std::string_view binary);

 private:
  void drop_least_recently_used() const;

  std::filesystem::path folder_;
  std::uintmax_t limit_bytes_;
  std::atomic<std::uintmax_t> stored_bytes_ = 0;
};

/// The cache in `cache_folder()`, as that was at the first call.
KernelCache& user_kernel_cache();

}  // namespace chanwise
