// The definitions, in float64 on the CPU: what every other algorithm is tested against.
#include <cmath>
#include <numeric>
#include <vector>

#include "core/element.h"
#include "ops/lookup/problem.h"

namespace chanwise::lookup {
namespace {

// An operand as images of pixels, each with its values side by side. One that is absent has none.
class Table {
 public:
  Table(const Operand& operand, void* data) : data_(data) {
    if (operand.view == &absent_view()) return;
    const View& view = *operand.view;
    const Dims order = view.sizes.size() == 3   ? Dims{0, 2, 1}
                       : view.sizes.size() == 4 ? Dims{0, 2, 3, 1}
                                                : Dims{0, 3, 4, 1, 2};
    dtype_ = view.dtype;
    width_ = view.sizes[1] * (view.sizes.size() == 5 ? view.sizes[2] : 1);
    values_.resize(element_count(view.sizes));
    pixels_ = values_.empty() ? 0 : std::ssize(values_) / view.sizes[0] / width_;
    offsets_ = offsets_of(rearranged(view, order));
    if (operand.written) return;
    for (std::size_t i = 0; i < values_.size(); ++i) values_[i] = read_element(dtype_, data, offsets_[i]);
    offsets_ = {};
  }

  explicit operator bool() const { return !values_.empty(); }
  double* at(i64 image, i64 pixel) { return values_.data() + (image * pixels_ + pixel) * width_; }

  void write(double scale) const {
    for (std::size_t i = 0; i < offsets_.size(); ++i) write_element(dtype_, data_, offsets_[i], scale * values_[i]);
  }

 private:
  void* data_;
  DType dtype_ = DType::float64;
  i64 width_ = 0;
  i64 pixels_ = 0;
  std::vector<std::int64_t> offsets_;  // of a result
  std::vector<double> values_;
};

// `compute(tables, image, pixel)` adds to the results, which are then scaled.
template <class Kind>
Schedule for_each_pixel(const Kind& problem, const Extents& extents, double scale, auto compute) {
  return {.on_host = [=](const Operands& operands) {
    std::vector<Table> tables;
    for (const Operand& operand : operands_of(problem)) tables.emplace_back(operand, operands[tables.size()]);
    for (i64 image = 0; extents.pixels > 0 && image < extents.images; ++image) {
      for (int pixel = 0; pixel < extents.pixels; ++pixel) compute(tables, image, pixel);
    }
    for (const Table& table : tables) table.write(scale);
  }};
}

// The points of a level that one pixel's taps lie between.
class Window {
 public:
  Window(Reach reach, const Level& level, int halvings, double x, double y, bool magnitudes)
      : reach_(reach), shrink_(std::ldexp(1, -halvings)), minus_(magnitudes ? 1 : -1), weights_(reach.corners()) {
    const double at[2] = {x * shrink_, reach.stereo ? y : y * shrink_};
    if (!std::isfinite(x) || !std::isfinite(y)) return;
    for (int axis = 0; axis < 2; ++axis) {
      shares_[axis][0] = std::floor(at[axis]) + 1 - at[axis];
      shares_[axis][1] = at[axis] - std::floor(at[axis]);
    }
    for (int corner = 0; corner < reach.corners(); ++corner) {
      const int i = corner % reach.columns(), j = corner / reach.columns();
      const double column = std::floor(at[0]) - reach.radius + i;
      const double row = reach.stereo ? y : std::floor(at[1]) - reach.radius + j;
      if (column < 0 || column >= level.width || row < 0 || row >= level.height) continue;
      inside_.emplace_back(corner, level.position({static_cast<int>(column), static_cast<int>(row)}));
    }
  }

  /// `value(position)` gives the volume. `taps` are the results or, `backward`, their gradients, from which it adds to
  /// any `slopes` and calls `spread(position, gradient)`.
  void sample(const auto& value, double* taps, bool backward, double* slopes, const auto& spread) {
    if (inside_.empty()) return;
    std::vector<double> values(reach_.corners());
    if (!backward || slopes != nullptr) {
      for (const auto& [corner, position] : inside_) values[corner] = value(position);
    }
    for (int tap = 0; tap < reach_.taps(); ++tap) {
      for (int near = 0; near < (reach_.stereo ? 2 : 4); ++near) {
        const int right = near % 2, below = near / 2;
        const int corner = (tap % reach_.taps_down() + below) * reach_.columns() + tap / reach_.taps_down() + right;
        const double across = shares_[0][right], down = shares_[1][below];
        if (!backward) taps[tap] += across * down * values[corner];
        if (backward) weights_[corner] += across * down * taps[tap];
        if (slopes == nullptr) continue;
        slopes[0] += (right == 1 ? 1 : minus_) * shrink_ * down * values[corner] * taps[tap];
        if (!reach_.stereo) slopes[1] += (below == 1 ? 1 : minus_) * shrink_ * across * values[corner] * taps[tap];
      }
    }
    if (!backward) return;
    for (const auto& [corner, position] : inside_) spread(position, weights_[corner]);
  }

 private:
  Reach reach_;
  double shrink_;
  double minus_;
  double shares_[2][2] = {};
  std::vector<std::pair<int, int>> inside_;  // a corner and its position
  std::vector<double> weights_;
};

void add_times(double* sums, double factor, const double* values, int count) {
  for (int i = 0; i < count; ++i) sums[i] += factor * values[i];
}

}  // namespace

Schedule reference_for(const Pyramid& problem) {
  const PyramidGeometry geometry = geometry_of(problem);
  return for_each_pixel(problem, geometry.extents, 1, [=](std::vector<Table>& tables, i64 image, int pixel) {
    const Point own = geometry.extents.pixel(pixel);
    for (int level = 0; level < geometry.levels.count; ++level) {
      const Point point{own.x >> level, problem.stereo ? own.y : own.y >> level};
      if (!geometry.levels.at[level].box().holds(point.x, point.y)) continue;
      double* const fine = tables[image_slot].at(image, pixel);
      double* const coarse = tables[levels_slot].at(image, geometry.levels.at[level].position(point));
      add_times(problem.backward ? fine : coarse, std::ldexp(1, problem.stereo ? -level : -2 * level),
                problem.backward ? coarse : fine, geometry.extents.channels);
    }
  });
}

Schedule reference_for(const Lookup& problem, bool magnitudes) {
  const Geometry geometry = geometry_of(problem);
  const Reach reach = reach_of(problem.radius, problem.stereo);
  const int channels = geometry.extents.channels;
  const auto compute = [=](std::vector<Table>& tables, i64 image, int pixel) {
    const double* const first = tables[first_slot].at(image, pixel);
    const double* const coords = tables[coords_slot].at(image, pixel);
    const auto product = [&](int position) {
      return std::inner_product(first, first + channels, tables[pyramid_slot].at(image, position), 0.0);
    };
    const auto spread = [&](int position, double weight) {
      if (Table& table = tables[first_gradient_slot]) {
        add_times(table.at(image, pixel), weight, tables[pyramid_slot].at(image, position), channels);
      }
      if (Table& table = tables[pyramid_gradient_slot]) add_times(table.at(image, position), weight, first, channels);
    };
    const double y = reach.stereo ? geometry.extents.pixel(pixel).y : coords[1];
    for (i64 level = 0; level < geometry.levels.count; ++level) {
      Window(reach, geometry.levels.at[level], static_cast<int>(level), coords[0], y, magnitudes)
          .sample(product, tables[output_slot].at(image, pixel) + level * reach.taps(), !is_forward(problem),
                  problem.coords_gradient ? tables[coords_gradient_slot].at(image, pixel) : nullptr, spread);
    }
  };
  return for_each_pixel(problem, geometry.extents, geometry.scale, compute);
}

Schedule reference_for(const VolumeLookup& problem, bool magnitudes) {
  const VolumeGeometry geometry = geometry_of(problem);
  const Reach reach = reach_of(problem.radius, true);
  const i64 groups = geometry.extents.channels;
  return for_each_pixel(problem, geometry.extents, 1, [=](std::vector<Table>& tables, i64 image, int pixel) {
    for (i64 layer = 0; layer < geometry.levels * groups; ++layer) {
      const auto level = static_cast<int>(layer / groups);
      const i64 block = i64{1} << level;
      const auto block_in = [&](Slot slot, int place) {
        return tables[slot].at(image, pixel) + layer % groups * geometry.depth + place * block;
      };
      const auto mean = [&](int place) {
        const double* const values = block_in(volume::volume_slot, place);
        return std::ldexp(std::accumulate(values, values + block, 0.0), -level);
      };
      const auto spread = [&](int place, double weight) {
        for (i64 i = 0; problem.volume_gradient && i < block; ++i) {
          block_in(volume::volume_gradient_slot, place)[i] += std::ldexp(weight, -level);
        }
      };
      Window(reach, {1, geometry.depth >> level}, level, *tables[volume::coords_slot].at(image, pixel), 0, magnitudes)
          .sample(mean, tables[volume::output_slot].at(image, pixel) + layer * reach.taps(), !samples(problem),
                  problem.coords_gradient ? tables[volume::coords_gradient_slot].at(image, pixel) : nullptr, spread);
    }
  });
}

}  // namespace chanwise::lookup
