#include "runtime/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <memory>
#include <random>

namespace chanwise {
namespace {

namespace fs = std::filesystem;

/// Returns once the bytes are on the disk.
std::error_code write_new_file(const fs::path& path, std::string_view bytes) {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "wxe"), std::fclose);
  const bool written = file && std::fwrite(bytes.data(), 1, bytes.size(), file.get()) == bytes.size() &&
                       std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0;
  return {written ? 0 : errno, std::generic_category()};
}

}  // namespace

std::string read_file(const fs::path& path, std::uintmax_t limit_bytes) {
  std::error_code error;
  const std::uintmax_t size = fs::file_size(path, error);
  if (error || size > limit_bytes) return {};
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes))) return {};
  return bytes;
}

std::error_code publish(const fs::path& path, std::string_view bytes) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  if (error) return error;

  // A process id would not be unique among the machines and containers that share a folder.
  std::random_device random;
  const fs::path temporary =
      path.string() + '.' + std::to_string(std::uniform_int_distribution<std::uint64_t>()(random));
  error = write_new_file(temporary, bytes);
  if (!error) fs::rename(temporary, path, error);
  if (error) unlink(temporary.c_str());
  return error;
}

FileLock::FileLock(const fs::path& path) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  descriptor_ = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  while (flock(descriptor_, LOCK_EX) != 0 && errno == EINTR) {
  }
}

FileLock::~FileLock() { close(descriptor_); }

}  // namespace chanwise
