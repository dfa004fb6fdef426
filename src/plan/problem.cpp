#include "plan/problem.h"

#include <algorithm>
#include <array>

#include "core/fields.h"

namespace chanwise {
namespace {

Problem blank_problem(std::string_view name) {
  std::string names;
  for (const Problem& problem : blank_problems()) {
    if (operator_of(problem) == name) return problem;
    names.append(names.empty() ? "" : ", ").append(operator_of(problem));
  }
  throw InvalidArgument("'" + std::string(name) + "': a problem line starts with its operator: " + names);
}

std::string_view keys_of(const Problem& problem) {
  return with_description(problem, [](const auto& description, const auto&) { return description.keys; });
}

std::size_t slot_named(const std::vector<Operand>& operands, std::string_view name) {
  const auto found = std::ranges::find(operands, name, &Operand::name);
  if (found != operands.end()) return found - operands.begin();
  std::string message = "'" + std::string(name) + "': unknown operand; expected one of:";
  for (const Operand& operand : operands) message.append(" ").append(operand.name);
  throw InvalidArgument(message);
}

// Reads or writes all the fields. `format` is what holds if the line does not say.
void list_fields(Fields& fields, Problem& problem, Format format) {
  fields.choice("dtype", format.dtype, dtype_names, std::nullopt);
  fields.choice("layout", format.layout, layout_names);
  with_description(problem, [&](const auto& description, auto& own) {
    description.options(fields, own);
    description.shapes(fields, own, format);
  });
}

Fields checked_fields(Problem problem) {
  with_description(problem, [](const auto& description, const auto& own) { description.check(own); });
  const std::vector<Operand> operands = operands_in(problem);
  Fields fields(Fields::Mode::writing);
  list_fields(fields, problem, {operands[0].view->dtype, layout_of(*operands[0].view)});
  for (const Operand& operand : operands) fields.check(operand);
  return fields;
}

// That of the first operand or, where that is a gradient yet to be made, of the output.
Format format_of(std::span<const NamedView> views, std::string_view first) {
  for (const std::string_view name : {first, std::string_view("output")}) {
    const auto found = std::ranges::find(views, name, &NamedView::name);
    if (found != views.end()) return {found->view.dtype, layout_like(found->view)};
  }
  return {DType::float32, Layout::channels_first};
}

}  // namespace

std::span<const Problem> blank_problems() {
  static const auto problems = []<std::size_t... Index>(std::index_sequence<Index...>) {
    return std::array{Problem(std::in_place_index<Index>)...};
  }(std::make_index_sequence<std::variant_size_v<Problem>>());
  return problems;
}

std::string_view operator_of(const Problem& problem) {
  return with_description(problem, [](const auto& description, const auto&) { return description.name; });
}

void validate(const Problem& problem) { checked_fields(problem); }

std::size_t hash_of(const Problem& problem) {
  Fields fields(Fields::Mode::hashing);  // which changes nothing
  with_description(const_cast<Problem&>(problem),
                   [&](const auto& description, auto& own) { description.options(fields, own); });
  std::size_t hash = fields.hash();
  for (const Operand& operand : operands_in(problem)) {
    hash = operand.view == &absent_view() ? hash + 1 : hash_of(*operand.view, hash);
  }
  return hash;
}

std::vector<Operand> operands_in(const Problem& problem) {
  return std::visit([](const auto& own) { return operands_of(own); }, problem);
}

Work least_work(const Problem& problem) {
  validate(problem);
  return with_description(problem, [](const auto& description, const auto& own) { return description.work(own); });
}

std::string to_string(const Problem& problem) {
  std::vector<Field> sorted = checked_fields(problem).all();
  const std::vector<Operand> operands = operands_in(problem);
  const std::vector<std::string_view> keys = split(keys_of(problem), ' ');
  std::ranges::stable_sort(sorted, {}, [&](const Field& field) {
    const std::size_t place = std::ranges::find(keys, field.key) - keys.begin();
    return place < keys.size() ? place : place + slot_named(operands, split(field.key, '.')[0]);
  });
  std::string line(operator_of(problem));
  for (const Field& field : sorted) line += " " + field.key + "=" + field.value;
  return line;
}

Problem make_problem(std::string_view call, std::span<const NamedView> views) {
  Fields fields(call, views);
  Problem problem = blank_problem(fields.operator_name());
  fields.expect_keys(keys_of(problem));
  std::vector<Operand> operands = operands_in(problem);
  for (const auto& [name, view] : views) {
    if (view.sizes.empty()) throw InvalidArgument(std::string(name) + " must have at least one axis");
    if (std::ranges::count(views, name, &NamedView::name) > 1)
      throw InvalidArgument(std::string(name) + " is given twice");
    validate(Operand{.name = name, .view = &view});
    const auto place = [slot = slot_named(operands, name)](const auto& description, auto& own) {
      return description.roles[slot].field(own, true);
    };
    if (View* const field = with_description(problem, place)) *field = view;
  }
  list_fields(fields, problem, format_of(views, operands[0].name));
  fields.finish();
  with_description(problem, [](const auto& description, const auto& own) { description.check(own); });
  operands = operands_in(problem);
  for (const Operand& operand : operands) fields.check(operand);
  for (const auto& [name, view] : views) {
    const View& taken = *operands[slot_named(operands, name)].view;
    if (&taken == &absent_view()) throw InvalidArgument("this pass takes no " + std::string(name));
    if (taken != view)
      throw InvalidArgument(std::string(name) + " must have the view of the operand that it belongs to");
  }
  return problem;
}

Problem parse_problem(std::string_view line) { return make_problem(line, {}); }

std::vector<OperandInfo> describe_operands(const Problem& problem) {
  std::vector<OperandInfo> infos;
  for (const auto& [name, view, written] : operands_in(problem)) {
    const auto axes = [slot = infos.size()](const auto& description, const auto&) {
      return description.roles[slot].axes;
    };
    infos.push_back({.name = name, .written = written, .axes = with_description(problem, axes)});
    if (view != &absent_view()) infos.back().view = *view;
  }
  return infos;
}

std::vector<OperandInfo> describe_operands(std::string_view operator_name) {
  return describe_operands(blank_problem(operator_name));
}

std::vector<std::string_view> gradient_passes(const Problem& forward) {
  auto passes =
      split(with_description(forward, [](const auto& description, const auto&) { return description.gradients; }), ' ');
  std::erase(passes, "");
  return passes;
}

std::optional<Problem> gradient_of(const Problem& forward, std::string_view pass) try {
  return with_description(forward, [&](const auto& description, const auto& own) -> std::optional<Problem> {
    if (description.in_pass == nullptr) return parse_problem(to_string(forward) + " pass=" + std::string(pass));
    const auto gradient = description.in_pass(own, pass);
    if (!gradient) return std::nullopt;
    validate(Problem(*gradient));
    return *gradient;
  });
} catch (const InvalidArgument&) {
  return std::nullopt;  // It would write a broadcast operand, or integers.
}

std::vector<Problem> all_passes(const Problem& forward) {
  std::vector<Problem> problems{forward};
  for (const std::string_view pass : gradient_passes(forward)) {
    if (const auto gradient = gradient_of(forward, pass)) problems.push_back(*gradient);
  }
  return problems;
}

}  // namespace chanwise
