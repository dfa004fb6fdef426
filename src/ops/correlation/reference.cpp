// The definition, in float64 on the CPU: what every other algorithm is tested against. Both passes are one walk over
// the (first, second, output) triples that meet, and differ only in which of the three they add to.
#include <algorithm>
#include <cmath>
#include <vector>

#include "core/element.h"
#include "ops/correlation/algorithms.h"

namespace chanwise::correlation {
namespace {

// One image of an operand, or one channel of that, as dense doubles.
class Part {
 public:
  Part(const View& view, void* data, std::size_t first_axis)
      : view_(view),
        data_(data),
        first_axis_(first_axis),
        values_(element_count(Dims(std::span(view.sizes).subspan(first_axis)))) {}

  double& operator[](i64 index) { return values_[index]; }
  void clear() { std::ranges::fill(values_, 0); }

  void load(i64 image, i64 channel = 0) {
    for_each(image, channel, [&](double& value, i64 offset) { value = read_element(view_.dtype, data_, offset); });
  }
  void store(double divisor, i64 image, i64 channel = 0) {
    for_each(image, channel,
             [&](double value, i64 offset) { write_element(view_.dtype, data_, offset, value / divisor); });
  }

 private:
  void for_each(i64 image, i64 channel, const auto& visit) {
    auto value = values_.begin();
    const auto walk = [&](const auto& deeper, std::size_t axis, i64 offset) -> void {
      if (axis == view_.sizes.size()) return visit(*value++, offset);
      for (i64 at = 0; at < view_.sizes[axis]; ++at) deeper(deeper, axis + 1, offset + at * step_of(view_, axis));
    };
    walk(walk, first_axis_, image * step_of(view_, 0) + channel * step_of(view_, 1));
  }

  const View& view_;
  void* data_;
  std::size_t first_axis_;
  std::vector<double> values_;
};

// Along one axis. A coordinate in the padding is -1.
struct Triple {
  i64 first;
  i64 second;
  i64 entry;
  i64 output;
};

std::vector<Triple> triples_of(const Reach& reach, const Comparison& comparison) {
  const Axis& axis = reach.window;
  const auto inside = [&](i64 at) { return at >= 0 && at < axis.input ? at : -1; };
  std::vector<Triple> triples;
  for (i64 entry = 0; entry < reach.patch; ++entry) {
    for (i64 tap = 0; tap < axis.taps; ++tap) {
      for (i64 output = 0; output < axis.output; ++output) {
        const i64 at = output * axis.stride - axis.pad + tap * axis.dilation;
        const i64 shift = comparison.one_sided ? -entry : entry - (reach.patch - 1) / 2;
        const Triple triple{inside(at), inside(at + shift * reach.patch_dilation), entry, output};
        if (comparison.measure == Measure::difference || std::min(triple.first, triple.second) >= 0)
          triples.push_back(triple);
      }
    }
  }
  return triples;
}

class Reference {
 public:
  Reference(const Correlation& problem, const Operands& operands)
      : problem_(problem),
        operands_(operands),
        geometry_(sides_of(problem).geometry),
        rows_(triples_of(geometry_.axes[0], problem.comparison)),
        columns_(triples_of(geometry_.axes[1], problem.comparison)),
        first_(problem.first, operands[first_slot], 2),
        second_(problem.second, operands[second_slot], 2),
        volume_(problem.output, operands[output_slot], 1) {}

  void forward(i64 image) {
    volume_.clear();
    for (i64 channel = 0; channel < problem_.first.sizes[1]; ++channel) {
      for_each_term(image, channel, [&](double a, double b, double& y, i64 /*first*/, i64 /*second*/) {
        y += is_product() ? a * b : std::abs(a - b);
      });
    }
    volume_.store(geometry_.divisor, image);
  }

  void backward(i64 image, const View& view, Slot slot) {
    const bool of_first = slot == first_gradient_slot;
    Part gradient(view, operands_[slot], 2);
    volume_.load(image);
    for (i64 channel = 0; channel < problem_.first.sizes[1]; ++channel) {
      gradient.clear();
      for_each_term(image, channel, [&](double a, double b, double dy, i64 first, i64 second) {
        const auto [own, other] = of_first ? std::pair(a, b) : std::pair(b, a);
        const i64 at = of_first ? first : second;
        if (at >= 0) gradient[at] += is_product() ? dy * other : own > other ? dy : own < other ? -dy : 0;
      });
      gradient.store(geometry_.divisor, image, channel);
    }
  }

 private:
  [[nodiscard]] bool is_product() const { return problem_.comparison.measure == Measure::product; }

  void for_each_term(i64 image, i64 channel, auto visit) {
    const auto& [down, across] = geometry_.axes;
    const auto pixel = [width = across.window.input](i64 row, i64 column) {
      return row < 0 || column < 0 ? -1 : row * width + column;
    };
    first_.load(image, channel);
    second_.load(image, channel);
    for (const Triple& row : rows_) {
      for (const Triple& column : columns_) {
        const i64 first = pixel(row.first, column.first);
        const i64 second = pixel(row.second, column.second);
        const i64 entry = (channel / geometry_.channels * down.patch + row.entry) * across.patch + column.entry;
        visit(first < 0 ? 0 : first_[first], second < 0 ? 0 : second_[second],
              volume_[(entry * down.window.output + row.output) * across.window.output + column.output], first, second);
      }
    }
  }

  const Correlation& problem_;
  const Operands& operands_;
  Geometry geometry_;
  std::vector<Triple> rows_;
  std::vector<Triple> columns_;
  Part first_;
  Part second_;
  Part volume_;
};

}  // namespace

Verdict plan_reference(const Correlation& problem, const Request& /*request*/) {
  const auto run = [problem](const Operands& operands) {
    if (problem.first.sizes[0] == 0) return;
    Reference reference(problem, operands);
    for (i64 image = 0; image < problem.first.sizes[0]; ++image) {
      if (!is_backward(problem)) reference.forward(image);
      if (problem.first_gradient) reference.backward(image, *problem.first_gradient, first_gradient_slot);
      if (problem.second_gradient) reference.backward(image, *problem.second_gradient, second_gradient_slot);
    }
  };
  constexpr double terms_per_us = 500;  // one scalar core, roughly
  return std::vector{Schedule{.on_host = run, .estimate_us = terms_of(problem) / terms_per_us}};
}

}  // namespace chanwise::correlation
