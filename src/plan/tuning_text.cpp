#include "plan/tuning_text.h"

#include <charconv>
#include <iomanip>
#include <optional>
#include <sstream>

#include "core/line.h"

namespace chanwise {
namespace {

constexpr std::string_view format = "chanwise-tuning ";
constexpr int version = 1;
constexpr std::string_view card_key = "card ";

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

// A problem's line stays text, so the entries of operators that this release lacks survive a merge.
bool add_entry(std::string_view entry, TuningText& contents) {
  const auto problem = take_until(entry, " -> ");
  const auto algorithm = take_until(entry, " [");
  const auto label = take_until(entry, "] ");
  const auto time = take_until(entry, " us");
  double time_us = 0;
  if (!problem || !algorithm || !label || !time || !parse(*time, time_us)) return false;
  contents.winners[std::string(*problem)] = {std::string(*algorithm), std::string(*label), time_us};
  return true;
}

}  // namespace

TuningText parse_tuning(std::string_view text, std::string_view card) {
  const std::vector<std::string_view> lines = lines_of(text);
  int found = 0;
  if (!lines[0].starts_with(format) || !parse(lines[0].substr(format.size()), found) || found < version) {
    return {.fault = "is damaged"};
  }
  if (found > version) return {.fault = "is from a newer release of chanwise", .foreign = true};
  if (lines.size() < 3 || !lines[1].starts_with(card_key)) return {.fault = "is damaged"};
  if (const std::string_view other = lines[1].substr(card_key.size()); other != card) {
    return {.fault = "is for another card (" + std::string(other) + ")", .foreign = true};
  }
  TuningText contents;
  for (std::size_t index = 2; index < lines.size(); ++index) {
    if (lines[index].empty() || add_entry(lines[index], contents) || !contents.fault.empty()) continue;
    contents.fault = "is damaged at line " + std::to_string(index + 1);
  }
  return contents;
}

std::string tuning_text(const Winners& winners, std::string_view card) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << format << version << '\n' << card_key << card << '\n' << std::fixed << std::setprecision(1);
  for (const auto& [line, winner] : winners) {
    text << line << " -> " << winner.algorithm << " [" << winner.label << "] " << winner.time_us << " us\n";
  }
  return text.str();
}

}  // namespace chanwise
