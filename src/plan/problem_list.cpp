#include "plan/problem_list.h"

#include <algorithm>
#include <unordered_set>

#include "chanwise/tune.h"
#include "core/fields.h"
#include "plan/problem.h"

namespace chanwise {
namespace {

constexpr std::string_view log_prefix = "chanwise:";
constexpr std::string_view log_arrow = "->";

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

std::string_view first_word(std::string_view text) { return text.substr(0, text.find(' ')); }

bool starts_with_operator(std::string_view text) {
  return std::ranges::count(blank_problems(), first_word(text), operator_of) > 0;
}

// Whether what follows the log's prefix is a problem and its algorithm, or the beginning of one.
bool is_entry(std::string_view message) {
  const std::string_view second_word = first_word(trimmed(message.substr(first_word(message).size())));
  if (starts_with_operator(message) && contains(second_word, "=")) return true;
  for (const Problem& blank : blank_problems()) {
    for (const char* key : {" input=", " pass="}) {
      if (!message.empty() && (std::string(operator_of(blank)) + key).starts_with(message)) return true;
    }
  }
  return !message.starts_with("warning:") && contains(message, "input=") && contains(message, log_arrow);
}

// The entries of the log in a line, after whatever a launcher or the program put before them. Ranks that write to one
// file may leave several in a line.
std::vector<std::string_view> entries_in(std::string_view line) {
  std::vector<std::string_view> entries;
  for (std::size_t start = line.find(log_prefix); start != std::string_view::npos; start = line.find(log_prefix)) {
    line.remove_prefix(start + log_prefix.size());
    const std::string_view message = trimmed(line.substr(0, line.find(log_prefix)));
    if (is_entry(message)) entries.push_back(message);
  }
  return entries;
}

// A log holds whatever else the program wrote, too, and that may begin with a word such as "pad".
bool is_problem_among_output(std::string_view line) {
  const bool has_input = contains(line, " input=");
  const bool has_filter = contains(line, " filter=");
  if (starts_with_operator(line)) return has_input || has_filter;
  // The operator is misspelt, or an entry has lost its prefix. The parser will say so.
  const bool keys_follow = contains(first_word(trimmed(line.substr(first_word(line).size()))), "=");
  return has_input && has_filter && (keys_follow || contains(line, log_arrow));
}

std::vector<Problem> problems_in(std::string_view line, bool in_log) {
  const std::vector<std::string_view> entries = entries_in(line);
  const std::string_view own =
      trimmed(line.substr(0, std::min(line.find('#'), in_log ? line.find(log_prefix) : line.size())));
  std::vector<Problem> problems;
  if (in_log ? is_problem_among_output(own) : !own.empty()) {
    const Problem problem = parse_problem(own);
    problems = Fields(own).find("pass") != nullptr ? std::vector{problem} : all_passes(problem);
  }
  for (const std::string_view entry : entries) {
    if (!contains(entry, log_arrow)) throw InvalidArgument("an entry of the log is cut off before its '->'");
    problems.push_back(parse_problem(entry.substr(0, entry.find(log_arrow))));
  }
  return problems;
}

}  // namespace

std::vector<std::string> problem_lines(std::string_view text) {
  if (text.size() > text_limit) {
    throw InvalidArgument("a list of problems may have " + std::to_string(text_limit >> 20) +
                          " MiB. From a longer log, take the lines with \"chanwise: \"");
  }
  const std::string plain = plain_text(text);
  const std::vector<std::string_view> lines = lines_of(plain);
  const bool is_log = std::ranges::any_of(lines, [](std::string_view line) { return !entries_in(line).empty(); });
  std::vector<std::string> found;
  std::unordered_set<std::string> seen;
  for (std::size_t index = 0; index < lines.size(); ++index) {
    try {
      for (const Problem& problem : problems_in(lines[index], is_log)) {
        if (const auto [line, is_new] = seen.insert(to_string(problem)); is_new) found.push_back(*line);
      }
    } catch (const InvalidArgument& error) {
      if (lines.size() == 1) throw;
      throw InvalidArgument("line " + std::to_string(index + 1) + ": " + error.what());
    }
  }
  return found;
}

std::vector<Problem> parse_problems(std::string_view text) {
  const std::vector<std::string> lines = problem_lines(text);
  std::vector<Problem> problems;
  problems.reserve(lines.size());
  for (const std::string& line : lines) problems.push_back(parse_problem(line));
  return problems;
}

}  // namespace chanwise
