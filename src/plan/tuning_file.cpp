#include "plan/tuning_file.h"

#include <algorithm>
#include <charconv>
#include <iomanip>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "core/line.h"
#include "runtime/files.h"
#include "runtime/kernel_cache.h"
#include "runtime/log.h"
#include "runtime/once_map.h"

namespace chanwise {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view format = "chanwise-tuning ";
constexpr int version = 1;
constexpr std::string_view card_key = "card ";
// Room for some hundred thousand entries.
constexpr std::uintmax_t limit_bytes = std::uintmax_t{64} << 20;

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

// Takes the text before `end` off `rest`, with `end` itself.
std::optional<std::string_view> take_until(std::string_view& rest, std::string_view end) {
  const std::size_t size = rest.find(end);
  if (size == std::string_view::npos) return std::nullopt;
  const std::string_view taken = rest.substr(0, size);
  rest.remove_prefix(size + end.size());
  return taken;
}

template <class Number>
bool parse(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc{} && end == text.data() + text.size();
}

struct Contents {
  std::map<std::string, Winner> winners;
  std::string fault;     // why some or all of the file is left out
  bool foreign = false;  // whether it is of use to someone else
};

// A problem's line stays text, so the entries of operators that this release lacks survive a merge.
bool add_entry(std::string_view entry, Contents& contents) {
  const auto problem = take_until(entry, " -> ");
  const auto algorithm = take_until(entry, " [");
  const auto label = take_until(entry, "] ");
  const auto time = take_until(entry, " us");
  double time_us = 0;
  if (!problem || !algorithm || !label || !time || !parse(*time, time_us)) return false;
  contents.winners[std::string(*problem)] = {std::string(*algorithm), std::string(*label), time_us};
  return true;
}

Contents read(const fs::path& path, const std::string& card) {
  if (std::error_code ignored; !fs::exists(path, ignored)) return {};
  const std::string text = read_file(path, limit_bytes);
  const std::vector<std::string_view> lines = lines_of(text);
  int found = 0;
  if (!lines[0].starts_with(format) || !parse(lines[0].substr(format.size()), found) || found < version) {
    return {.fault = "is damaged or unreadable"};
  }
  if (found > version) return {.fault = "is from a newer release of chanwise", .foreign = true};
  if (lines.size() < 3 || !lines[1].starts_with(card_key)) return {.fault = "is damaged or unreadable"};
  if (const std::string_view other = lines[1].substr(card_key.size()); other != card) {
    return {.fault = "is for another card (" + std::string(other) + ")", .foreign = true};
  }
  Contents contents;
  for (std::size_t index = 2; index < lines.size(); ++index) {
    if (lines[index].empty() || add_entry(lines[index], contents) || !contents.fault.empty()) continue;
    contents.fault = "is damaged at line " + std::to_string(index + 1);
  }
  return contents;
}

std::string text_of(const std::map<std::string, Winner>& winners, const std::string& card) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << format << version << '\n' << card_key << card << '\n' << std::fixed << std::setprecision(1);
  for (const auto& [line, winner] : winners) {
    text << line << " -> " << winner.algorithm << " [" << winner.label << "] " << winner.time_us << " us\n";
  }
  return text.str();
}

}  // namespace

TuningFile::TuningFile(const fs::path& folder, const Gpu& gpu)
    : path_(folder.empty() ? folder : folder / "tuning" / file_name(card_of(gpu))), card_(card_of(gpu)) {
  Contents contents = read(path_, card_);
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
  Contents contents = read(path_, card_);
  if (contents.foreign) {
    throw std::runtime_error("the tuning file " + path_.string() + " " + contents.fault +
                             ". Remove it, or set CHANWISE_CACHE_DIR to another folder.");
  }
  contents.winners[to_string(problem)] = winner;
  if (const std::error_code error = publish(path_, text_of(contents.winners, card_))) {
    throw std::runtime_error("cannot write " + path_.string() + ": " + error.message() +
                             ". Set CHANWISE_CACHE_DIR to a writable folder.");
  }
  winners_ = std::move(contents.winners);
}

TuningFile& user_tuning_file(const Gpu& gpu) {
  // Never destroyed: a framework's threads may still plan while the process exits.
  static auto* const files = new OnceMap<std::string, std::unique_ptr<TuningFile>>;
  return *files->get(card_of(gpu), [&] { return std::make_unique<TuningFile>(cache_folder(), gpu); });
}

}  // namespace chanwise
