#include "plan/tuning_file.h"

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <utility>

#include "core/line.h"
#include "runtime/files.h"
#include "runtime/kernel_cache.h"
#include "runtime/log.h"
#include "runtime/once_map.h"

namespace chanwise {
namespace {

namespace fs = std::filesystem;

// A slice of a card has its name, but fewer multiprocessors.
std::string card_of(const Gpu& gpu) {
  return gpu.name + " " + gpu.target() + " x" + std::to_string(gpu.multiprocessors);
}

std::string file_name(std::string card) {
  const auto is_plain = [](char c) {
    return (c >= '0' && c <= '9') || (c >= 'A' && c <= 'Z') || (c >= 'a' && c <= 'z');
  };
  std::ranges::replace_if(card, [&](char c) { return !is_plain(c) && c != '_'; }, '-');
  return card + ".txt";
}

TuningText read(const fs::path& path, const std::string& card) {
  std::error_code error;
  if (!fs::exists(path, error)) return {};
  const std::string text = read_file(path, text_limit);
  if (text.empty() && fs::file_size(path, error) != 0) {
    return {.fault = "cannot be read, or has more than " + std::to_string(text_limit >> 20) + " MiB", .foreign = true};
  }
  return parse_tuning(text, card);
}

}  // namespace

TuningFile::TuningFile(const fs::path& folder, const Gpu& gpu)
    : path_(folder.empty() ? folder : folder / "tuning" / file_name(card_of(gpu))), card_(card_of(gpu)) {
  TuningText contents = read(path_, card_);
  if (!contents.fault.empty()) {
    warn_once("the tuning file " + path_.string() + " " + contents.fault + ". Estimates stand in for what is lost.");
  }
  winners_ = std::move(contents.winners);
}

std::optional<Winner> TuningFile::find(const Problem& problem) const {
  const std::scoped_lock lock(mutex_);
  if (winners_.empty()) return std::nullopt;
  const auto entry = winners_.find(to_string(problem));
  return entry == winners_.end() ? std::nullopt : std::optional(entry->second);
}

void TuningFile::store(const Problem& problem, const Winner& winner) {
  if (path_.empty()) throw std::runtime_error("cannot save a tuning file: set HOME or CHANWISE_CACHE_DIR");
  const std::scoped_lock lock(mutex_);
  const FileLock among_processes(path_.parent_path().concat(".lock"));
  TuningText contents = read(path_, card_);
  if (contents.foreign) {
    throw std::runtime_error("the tuning file " + path_.string() + " " + contents.fault +
                             ". Remove it, or set CHANWISE_CACHE_DIR to another folder.");
  }
  contents.winners[to_string(problem)] = winner;
  const std::string text = tuning_text(contents.winners, card_);
  std::error_code error;
  if (text.size() > text_limit) error = std::make_error_code(std::errc::file_too_large);
  // What could not be understood may still be mended by hand.
  if (!error && !contents.fault.empty()) error = publish(path_.string() + ".damaged", read_file(path_, text_limit));
  if (!error) error = publish(path_, text);
  if (error) {
    throw std::runtime_error("cannot write " + path_.string() + ": " + error.message() +
                             ". Set CHANWISE_CACHE_DIR to a writable folder.");
  }
  winners_ = std::move(contents.winners);
}

TuningFile& user_tuning_file(const Gpu& gpu) {
  static auto* const files = new OnceMap<std::string, std::unique_ptr<TuningFile>>;
  return *files->get(card_of(gpu), [&] { return std::make_unique<TuningFile>(cache_folder(), gpu); });
}

}  // namespace chanwise
