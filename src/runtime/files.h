// Whole files in a folder that other processes and machines share.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>

namespace chanwise {

/// Empty unless `path` is a readable, regular file of at most `limit_bytes`.
std::string read_file(const std::filesystem::path& path, std::uintmax_t limit_bytes);

/// Creates or replaces the file, and its folder if need be. A reader sees the old bytes or the new, never a part.
std::error_code publish(const std::filesystem::path& path, std::string_view bytes);

/// Holds an exclusive lock on a file, which it creates, for a scope. Where the file system gives none, it does nothing.
class FileLock {
 public:
  explicit FileLock(const std::filesystem::path& path);
  ~FileLock();

  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

 private:
  int descriptor_;
};

}  // namespace chanwise
