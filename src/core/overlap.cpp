// Count the bytes of one view up from its lowest, and those of the other down from its highest. They meet if the
// distance between those two is a sum of the strides of both, each taken at most as often as its axis allows.
#include "core/overlap.h"

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <span>
#include <vector>

#include "core/view.h"

namespace chanwise {
namespace {

/// Stands for any of 0, stride, 2 * stride, ..., reach bytes.
struct Term {
  std::int64_t stride;
  std::int64_t reach;
};

/// The terms of both views, by falling stride. Axes that continue each other without a gap become one.
std::vector<Term> terms_of(const View& a, const View& b) {
  std::vector<Term> axes;
  for (const View* view : {&a, &b}) {
    for (std::size_t axis = 0; axis < view->sizes.size(); ++axis) {
      const std::int64_t stride = std::abs(step_of(*view, axis)) * size_of(view->dtype);
      if (stride > 0) axes.push_back({.stride = stride, .reach = stride * (view->sizes[axis] - 1)});
    }
  }
  std::ranges::sort(axes, {}, &Term::stride);
  std::vector<Term> terms{{.stride = 1, .reach = size_of(a.dtype) + size_of(b.dtype) - 2}};  // within the elements
  for (const Term& axis : axes) {
    const auto continued = std::ranges::find_if(terms, [&](const Term& term) {
      return axis.stride % term.stride == 0 && axis.stride <= term.reach + term.stride;
    });
    if (continued == terms.end()) {
      terms.push_back(axis);
    } else {
      continued->reach += axis.reach;
    }
  }
  std::ranges::reverse(terms);
  return terms;
}

/// Whether the terms, which reach `reach` together, can add up to `distance`. It is true once `steps_left` runs out.
bool can_add_up(std::span<const Term> terms, std::int64_t reach, std::int64_t distance, int& steps_left) {
  if (terms.size() == 1 || --steps_left < 0) return true;
  // The larger strides only make multiples of their common divisor, and the smaller ones must cover the remainder.
  std::int64_t divisor = 0;
  for (std::int64_t smaller = reach; const Term& term : terms) {
    divisor = std::gcd(divisor, term.stride);
    smaller -= term.reach;
    if (distance % divisor > smaller) return false;
  }
  const Term& first = terms.front();
  const std::int64_t rest = reach - first.reach;
  for (std::int64_t part = std::min(first.reach, distance - distance % first.stride);
       part >= 0 && distance - part <= rest; part -= first.stride) {
    if (can_add_up(terms.subspan(1), rest, distance - part, steps_left)) return true;
  }
  return false;
}

}  // namespace

bool overlap(const View& a, const void* a_data, const View& b, const void* b_data) {
  if (std::ranges::count(a.sizes, 0) > 0 || std::ranges::count(b.sizes, 0) > 0) return false;
  const Extent of_a = extent_of(a), of_b = extent_of(b);
  const std::int64_t a_size = size_of(a.dtype), b_size = size_of(b.dtype);
  const auto apart =
      static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(b_data) - reinterpret_cast<std::uintptr_t>(a_data));
  const std::int64_t distance = apart + (of_b.highest + 1) * b_size - 1 - of_a.lowest * a_size;
  const std::int64_t reach = (of_a.highest - of_a.lowest + 1) * a_size + (of_b.highest - of_b.lowest + 1) * b_size - 2;
  if (distance < 0 || distance > reach) return false;
  int steps_left = 100'000;
  return can_add_up(terms_of(a, b), reach, distance, steps_left);
}

}  // namespace chanwise
