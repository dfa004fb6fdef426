#include "runtime/kernel_cache.h"

#include <unistd.h>

#include <algorithm>
#include <functional>
#include <system_error>
#include <vector>

#include "runtime/environment.h"
#include "runtime/files.h"
#include "runtime/log.h"

namespace chanwise {
namespace {

namespace fs = std::filesystem;

/// Opens every entry. Change the number when the format changes.
constexpr std::string_view format = "chanwise-kernel 1";
constexpr std::string_view extension = ".kernel";

/// 128-bit FNV-1a, in hexadecimal. It guards against accidents, not against someone who can write to the folder.
std::string digest(std::string_view bytes) {
  using Hash = unsigned __int128;
  constexpr Hash prime = (Hash{1} << 88) + 0x13b;
  Hash hash = (Hash{0x6c62272e07bb0142} << 64) + 0x62b821756295c58d;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * prime;

  constexpr std::string_view digits = "0123456789abcdef";
  std::string text;
  for (int shift = 124; shift >= 0; shift -= 4) text += digits[static_cast<std::size_t>(hash >> shift) % 16];
  return text;
}

/// The format is part of the name, so that releases with different ones do not keep replacing each other's entries.
std::string file_name(std::string_view key) { return digest(std::string(format).append(key)).append(extension); }

std::string header(const std::string& name, std::string_view binary) {
  return std::string(format) + ' ' + name + ' ' + std::to_string(binary.size()) + ' ' + digest(binary) + '\n';
}

}  // namespace

fs::path cache_folder() {
  if (const auto folder = environment("CHANWISE_CACHE_DIR")) return *folder;
  // The XDG specification says to ignore a relative path.
  if (const fs::path base = environment("XDG_CACHE_HOME").value_or(""); base.is_absolute()) return base / "chanwise";
  if (const auto home = environment("HOME")) return fs::path(*home) / ".cache" / "chanwise";
  return {};
}

KernelCache::KernelCache(const fs::path& folder, std::uintmax_t limit_bytes)
    : folder_(folder.empty() ? folder : folder / "kernels"), limit_bytes_(limit_bytes) {}

bool KernelCache::is_empty() const {
  std::error_code failure;
  return std::filesystem::is_empty(folder_, failure) || failure;
}

std::optional<std::string> KernelCache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string name = file_name(key);
  const std::string entry = read_file(folder_ / name, limit_bytes_);
  std::string binary = entry.substr(entry.find('\n') + 1);
  if (entry != header(name, binary) + binary) return std::nullopt;

  // Marks it as used. That fails in a read-only cache, from which nothing is dropped either.
  std::error_code ignored;
  fs::last_write_time(folder_ / name, fs::file_time_type::clock::now(), ignored);
  return binary;
}

void KernelCache::store(std::string_view key, std::string_view binary) {
  if (const auto fault = try_store(key, binary)) {
    warn_once("cannot store compiled kernels (" + *fault +
              "), so each process compiles its own. Set CHANWISE_CACHE_DIR to a writable folder.");
  }
}

std::optional<std::string> KernelCache::try_store(std::string_view key, std::string_view binary) {
  if (folder_.empty()) return "HOME is not set";
  const std::string name = file_name(key);
  const std::string entry = header(name, binary).append(binary);
  if (const std::error_code error = publish(folder_ / name, entry)) return folder_.string() + ": " + error.message();

  // Listing a full cache over a network takes longer than a compile, so do it only at the first store, and then
  // whenever another sixteenth of the limit has been stored.
  const std::uintmax_t interval = limit_bytes_ / 16 + 1;
  const std::uintmax_t before = stored_bytes_.fetch_add(entry.size());
  if (before == 0 || before % interval + entry.size() >= interval) drop_least_recently_used();
  return std::nullopt;
}

void KernelCache::drop_least_recently_used() const {
  struct File {
    fs::path path;
    fs::file_time_type used;
    std::uintmax_t bytes;
  };
  std::vector<File> files;
  std::error_code error;
  for (fs::directory_iterator at(folder_, error), end; !error && at != end; at.increment(error)) {
    // This includes the temporaries of killed writers, which thus age out like any unused entry.
    if (at->path().filename().string().find(extension) == std::string::npos) continue;
    std::error_code gone;
    const File file{.path = at->path(), .used = at->last_write_time(gone), .bytes = at->file_size(gone)};
    if (!gone) files.push_back(file);
  }

  std::ranges::sort(files, std::greater(), &File::used);
  std::uintmax_t total_bytes = 0;
  for (const File& file : files) {
    total_bytes += file.bytes;
    if (total_bytes > limit_bytes_) unlink(file.path.c_str());
  }
}

KernelCache& user_kernel_cache() {
  static auto& cache = *new KernelCache(cache_folder());
  return cache;
}

}  // namespace chanwise
