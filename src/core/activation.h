// What the host knows of each activation, from the table in device/activation.h.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>

#include "chanwise/epilogue.h"
#include "device/activation.h"

namespace chanwise {

inline constexpr auto activation_names = [] {
  std::array<std::string_view, activations::All::size> names;
  for (std::size_t i = 0; i < names.size(); ++i) names[i] = activations::All::traits[i].name;
  return names;
}();

/// Throws InvalidArgument unless it is one of the enumerators, which the functions below rely on.
void validate(Activation activation);

const activations::Traits& traits_of(Activation activation);
bool takes_int8(Activation activation);

/// As Python expressions in `v`, which call where, full_like, sigmoid, exp and erfc.
struct ActivationFormulas {
  std::string value, slope, curvature;
  std::optional<std::string> slope_from_value;  // here `v` is the value
};
ActivationFormulas formulas_of(Activation activation);

}  // namespace chanwise
