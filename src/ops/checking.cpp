#include "ops/checking.h"

#include <cmath>
#include <limits>

#include "core/element.h"

namespace chanwise {
namespace {

bool holds_indices(std::span<const Operand> operands, std::size_t slot) {
  return is_floating(operands[0].view->dtype) && !is_floating(operands[slot].view->dtype);
}

}  // namespace

double rounded(DType dtype, double value) {
  if (!is_floating(dtype) && std::abs(value) < 0x1p63) {
    const auto whole = static_cast<std::int64_t>(value);
    return read_element(dtype, &whole, 0);
  }
  double storage = 0;
  write_element(dtype, &storage, 0, value);
  return read_element(dtype, &storage, 0);
}

void Filling::draw(bool with_non_finite) {
  std::normal_distribution normal;
  for (double& value : values) {
    value = data != Data::random ? integer(-3, 3) : is_floating(dtype) ? normal(random) : integer(-128, 127);
    value = rounded(dtype, dtype == DType::uint64 ? std::abs(value) : value);  // a double cannot hold 2^64 - 3
  }
  if (!with_non_finite || data != Data::non_finite || values.empty() || !is_floating(dtype)) return;
  constexpr double infinity = std::numeric_limits<double>::infinity();
  values[random() % values.size()] = std::numeric_limits<double>::quiet_NaN();
  values[random() % values.size()] = infinity;
  values.back() = -infinity;
}

double Filling::integer(std::int64_t least, std::int64_t most) const {
  return static_cast<double>(std::uniform_int_distribution(least, most)(random));
}

double Filling::real(double least, double most) const { return std::uniform_real_distribution(least, most)(random); }

std::vector<Values> absolute(std::span<const Operand> operands, std::vector<Values> values) {
  for (std::size_t slot = 0; slot < operands.size(); ++slot) {
    if (holds_indices(operands, slot)) continue;
    for (double& value : values[slot]) value = std::abs(value);
  }
  return values;
}

void make_float64(std::span<const Operand> operands) {
  const bool has_indices = is_floating(operands[0].view->dtype);
  for (const Operand& operand : operands) {
    if (operand.view == &absent_view()) continue;
    View& view = const_cast<View&>(*operand.view);
    view = View::dense(has_indices && !is_floating(view.dtype) ? view.dtype : DType::float64, view.sizes);
  }
}

std::vector<Values> run_in_float64(std::span<const Operand> operands, const Schedule& schedule,
                                   std::vector<Values> values) {
  std::vector<std::vector<std::int64_t>> indices(operands.size());
  Operands addresses{};
  for (std::size_t slot = 0; slot < operands.size(); ++slot) {
    if (operands[slot].view == &absent_view()) continue;
    addresses[slot] = values[slot].data();
    if (!holds_indices(operands, slot)) continue;
    indices[slot].resize(values[slot].size());
    addresses[slot] = indices[slot].data();
    for (std::int64_t i = 0; const double value : values[slot]) {
      write_element(operands[slot].view->dtype, addresses[slot], i++, value);
    }
  }
  schedule.on_host(addresses);
  return values;
}

bool is_short(double factor) { return std::abs(factor) <= 256 && 16 * factor == std::round(16 * factor); }

}  // namespace chanwise
