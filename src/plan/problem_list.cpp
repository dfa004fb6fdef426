// Lists of problems, as people write them and as CHANWISE_LOG prints them.
#include <algorithm>
#include <optional>
#include <string>
#include <unordered_set>

#include "chanwise/tune.h"
#include "ops/depthwise/problem.h"
#include "plan/problem.h"

namespace chanwise {
namespace {

constexpr std::string_view log_prefix = "chanwise: ";
constexpr std::string_view log_arrow = " -> ";

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool starts_with_operator(std::string_view line) {
  const std::string name = lowered(line.substr(0, line.find_first_of(" \t")));
  return std::ranges::count(operator_names, name) > 0 && contains(line, "=");
}

bool is_broadcast(const View& view) { return element_count(view.sizes) > 0 && !has_distinct_elements(view); }

// What a line stands for if it names no pass.
std::vector<Problem> all_passes(std::string_view line) {
  const Problem problem = parse_problem(line);
  std::vector<Problem> problems{problem};
  if (const auto* shared = std::get_if<LocalShare>(&problem)) {
    LocalShare gradient = *shared;
    for (const auto& [pass, result] :
         {std::pair(Pass::grad_input, &shared->input), {Pass::grad_weight, &shared->weight}}) {
      gradient.pass = pass;
      if (!is_broadcast(*result)) problems.emplace_back(gradient);
    }
    return problems;
  }
  if (std::holds_alternative<FusedWgrad>(problem)) return problems;
  const auto* forward = std::get_if<Depthwise>(&problem);
  if (forward == nullptr) {
    const auto* pad = std::get_if<Pad>(&problem);
    if (std::holds_alternative<CausalUpdate>(problem) || (pad != nullptr && !is_floating(pad->input.dtype)))
      return problems;
    // The backward pass of these two writes the input.
    const bool remaps = pad != nullptr || std::holds_alternative<SlidingWindow>(problem);
    if (remaps && is_broadcast(*operands_in(problem).front().view)) return problems;
    return {problem, parse_problem(std::string(line) + " pass=backward")};
  }
  if (!is_floating(forward->input.dtype)) return problems;
  for (const Pass pass : {Pass::grad_input, Pass::grad_weight, Pass::backward}) {
    if (pass == Pass::backward && !depthwise::can_join_gradients(*forward)) continue;
    const Depthwise gradient = depthwise::in_pass(*forward, pass);
    const auto is_broadcast_result = [](const Operand& operand) {
      return operand.written && is_broadcast(*operand.view);
    };
    if (std::ranges::none_of(operands_of(gradient), is_broadcast_result)) problems.emplace_back(gradient);
  }
  return problems;
}

// The problem in a line of the log, before whose prefix a launcher may put something of its own, such as a rank.
std::optional<std::string_view> logged_problem(std::string_view line) {
  const std::size_t start = line.find(log_prefix);
  if (start == std::string_view::npos || line.starts_with('#')) return std::nullopt;
  line.remove_prefix(start + log_prefix.size());
  if (line.starts_with("warning: ") || !contains(line, log_arrow)) return std::nullopt;
  return line.substr(0, line.find(log_arrow));
}

std::vector<Problem> problems_in(std::string_view line, bool in_log) {
  if (const auto logged = logged_problem(line)) return {parse_problem(*logged)};
  line = line.substr(0, line.find('#'));
  // A log holds whatever else the program wrote, too.
  if (line.empty() || (in_log && !starts_with_operator(line))) return {};
  return Line(line).take("pass") ? std::vector{parse_problem(line)} : all_passes(line);
}

}  // namespace

std::vector<Problem> parse_problems(std::string_view text) {
  if (text.size() > text_limit) {
    throw InvalidArgument("a list of problems may have " + std::to_string(text_limit >> 20) +
                          " MiB. From a longer log, take the lines with \"chanwise: \"");
  }
  const std::vector<std::string_view> lines = lines_of(text);
  const bool is_log =
      std::ranges::any_of(lines, [](std::string_view line) { return logged_problem(line).has_value(); });
  std::vector<Problem> problems;
  std::unordered_set<std::string> seen;
  for (std::size_t index = 0; index < lines.size(); ++index) {
    try {
      for (const Problem& problem : problems_in(lines[index], is_log)) {
        if (seen.insert(to_string(problem)).second) problems.push_back(problem);
      }
    } catch (const InvalidArgument& error) {
      if (lines.size() == 1) throw;
      throw InvalidArgument("line " + std::to_string(index + 1) + ": " + error.what());
    }
  }
  return problems;
}

}  // namespace chanwise
