// Lists of problems, as people write them and as CHANWISE_LOG prints them.
#include <algorithm>
#include <string>

#include "chanwise/tune.h"
#include "ops/depthwise/problem.h"

namespace chanwise {
namespace {

constexpr std::string_view log_prefix = "chanwise: ";
constexpr std::string_view log_arrow = " -> ";

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// What a line stands for if it names no pass.
std::vector<Problem> all_passes(const Problem& problem) {
  std::vector<Problem> problems{problem};
  const auto* forward = std::get_if<Depthwise>(&problem);
  if (forward == nullptr) return problems;
  for (const Pass pass : {Pass::grad_input, Pass::grad_weight}) {
    const Depthwise gradient = depthwise::in_pass(*forward, pass);
    const auto is_broadcast_result = [](const Operand& operand) {
      return operand.written && element_count(operand.view->sizes) > 0 && !has_distinct_elements(*operand.view);
    };
    if (std::ranges::none_of(operands_of(gradient), is_broadcast_result)) problems.emplace_back(gradient);
  }
  return problems;
}

std::vector<Problem> problems_in(std::string_view line, bool in_log) {
  // A launcher may put something of its own, such as a rank, before the log's prefix.
  if (const std::size_t start = line.find(log_prefix); start != std::string_view::npos && !line.starts_with('#')) {
    line.remove_prefix(start + log_prefix.size());
    if (line.starts_with("warning: ") || !contains(line, log_arrow)) return {};
    return {parse_problem(line.substr(0, line.find(log_arrow)))};
  }
  line = line.substr(0, line.find('#'));
  // A log holds whatever else the program wrote, too.
  if (line.empty() || (in_log && !contains(line, " input="))) return {};
  const Problem problem = parse_problem(line);
  return Line(line).take("pass") ? std::vector{problem} : all_passes(problem);
}

}  // namespace

std::vector<Problem> parse_problems(std::string_view text) {
  const std::vector<std::string_view> lines = lines_of(text);
  const bool is_log = std::ranges::any_of(lines, [](std::string_view line) {
    return !line.starts_with('#') && contains(line, log_prefix) && contains(line, log_arrow);
  });
  std::vector<Problem> problems;
  for (std::size_t index = 0; index < lines.size(); ++index) {
    try {
      for (const Problem& problem : problems_in(lines[index], is_log)) {
        if (std::ranges::find(problems, problem) == problems.end()) problems.push_back(problem);
      }
    } catch (const InvalidArgument& error) {
      if (lines.size() == 1) throw;
      throw InvalidArgument("line " + std::to_string(index + 1) + ": " + error.what());
    }
  }
  return problems;
}

}  // namespace chanwise
