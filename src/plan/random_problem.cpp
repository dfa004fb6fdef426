#include "plan/random_problem.h"

#include <algorithm>
#include <random>
#include <set>
#include <string>
#include <utility>

#include "ops/draw.h"
#include "plan/problem.h"

namespace chanwise {
namespace {

constexpr double most_multiply_adds = 8e6;
constexpr double most_bytes = 1 << 20;

// Makes the operand what slicing, flipping, permuting or broadcasting would.
void rearrange(Draw& draw, const Operand& operand, const std::vector<Operand>& operands) {
  const View& view = *operand.view;
  const auto any_axis = [&] { return draw.form.between(0, std::ssize(view.sizes) - 1); };
  std::vector<std::int64_t> order;
  for (std::int64_t axis = 0; axis < std::ssize(view.sizes); ++axis) order.push_back(axis);
  std::ranges::stable_sort(order, std::greater(), [&](std::int64_t axis) { return view.strides[axis]; });
  if (draw.form.one_in(4)) std::swap(order.back(), order[any_axis()]);

  Dims whole = view.sizes;
  if (const std::int64_t axis = any_axis(); draw.form.one_in(2)) whole[axis] += draw.form.among({1, 3, 8});
  Dims strides = dense_in_order(view.dtype, whole, Dims(order)).strides;
  if (draw.form.one_in(6)) {
    for (std::size_t axis = 0; axis < strides.size(); ++axis) strides[axis] *= 2;
  }
  if (draw.form.one_in(4)) strides[any_axis()] *= -1;
  // A broadcast would repeat indices, and a backward pass writes gradients that lie like its operands.
  const bool shapes_result =
      std::ranges::any_of(operands, [&](const Operand& one) { return one.written && one.view == &view; });
  if (draw.form.one_in(4) && !shapes_result && view.dtype != DType::int32 && view.dtype != DType::int64)
    strides[any_axis()] = 0;
  draw.text << ' ' << operand.name << ".strides=" << join(strides, ',');
  if (draw.form.one_in(2)) draw.text << ' ' << operand.name << ".alignment=" << size_of(view.dtype);
}

std::string random_line(Draw draw) {
  std::vector<std::pair<std::string_view, void (*)(Draw&)>> all;
  for (const Problem& blank : blank_problems()) {
    with_description(blank, [&](const auto& description, const auto&) {
      for (const auto one : description.draws)
        if (one != nullptr) all.emplace_back(description.name, one);
    });
  }
  const auto [name, write] = all[draw.form.between(0, std::ssize(all) - 1)];
  draw.text << name;
  write(draw);
  draw.maybe(2, "layout=last");
  const Problem dense = parse_problem(draw.text.str());
  const std::vector<Operand> operands = operands_in(dense);
  std::set<const View*> seen{&absent_view()};
  for (const Operand& operand : operands) {
    if (seen.insert(operand.view).second && draw.form.one_in(6)) rearrange(draw, operand, operands);
  }
  return draw.text.str();
}

}  // namespace

// Validation decides what is a problem. Where a form admits no sizes, or hardly any, the family takes the next one.
Problem random_problem(std::uint64_t number) {
  constexpr int sizes_per_form = 40;
  std::mt19937_64 forms(number / random_family_size);
  std::mt19937_64 sizes(~number);
  for (;;) {
    const Dice form(forms());
    for (int attempt = 0; attempt < sizes_per_form; ++attempt) {
      try {
        const Problem problem = parse_problem(random_line({.form = form, .size = Dice(sizes())}));
        const Work work = least_work(problem);
        if (work.multiply_adds <= most_multiply_adds && work.bytes <= most_bytes) return problem;
      } catch (const InvalidArgument&) {
        continue;
      }
    }
  }
}

}  // namespace chanwise
