#include "core/activation.h"

#include "chanwise/error.h"
#include "core/line.h"

namespace chanwise {
namespace {

/// A value that records how it is computed.
struct Formula {
  std::string text;
  bool is_constant = false;

  explicit Formula(std::string expression) : text(std::move(expression)) {}
  Formula(double constant) : text(real_text(constant)), is_constant(true) {}

  /// Where no other operand gives a constant its type and shape.
  [[nodiscard]] std::string array() const { return is_constant ? "full_like(v, " + text + ")" : text; }

  static Formula between(const Formula& a, const char* sign, const Formula& b) {
    return Formula("(" + a.text + sign + b.text + ")");
  }
  friend Formula operator-(const Formula& a) { return Formula("(-" + a.text + ")"); }
  friend Formula operator+(const Formula& a, const Formula& b) { return between(a, " + ", b); }
  friend Formula operator-(const Formula& a, const Formula& b) { return between(a, " - ", b); }
  friend Formula operator*(const Formula& a, const Formula& b) { return between(a, " * ", b); }
  friend Formula operator<(const Formula& a, const Formula& b) { return between(a, " < ", b); }
  friend Formula operator>(const Formula& a, const Formula& b) { return between(a, " > ", b); }
  friend Formula operator>=(const Formula& a, const Formula& b) { return between(a, " >= ", b); }
};

struct FormulaMath {
  using Real = double;
  using Value = Formula;

  static Formula where(const Formula& condition, const Formula& yes, const Formula& no) {
    return Formula("where(" + condition.text + ", " + yes.text + ", " + no.array() + ")");
  }
  static Formula sigmoid(const Formula& v) { return Formula("sigmoid(" + v.text + ")"); }
  static Formula exponential(const Formula& v) { return Formula("exp(" + v.text + ")"); }
  static Formula reciprocal(const Formula& v) { return Formula::between(1, " / ", v); }
  static Formula erfc(const Formula& v) { return Formula("erfc(" + v.text + ")"); }
};

}  // namespace

void validate(Activation activation) {
  if (static_cast<int>(activation) >= activations::All::size) throw InvalidArgument("activation is not an Activation");
}

const activations::Traits& traits_of(Activation activation) {
  return activations::All::traits[static_cast<int>(activation)];
}

bool takes_int8(Activation activation) {
  bool takes = false;
  activations::All::visit(static_cast<int>(activation),
                          [&]<class Row>(Row) { takes = activations::takes_int8<Row, FormulaMath>; });
  return takes;
}

ActivationFormulas formulas_of(Activation activation) {
  ActivationFormulas formulas;
  const Formula v("v");
  activations::All::visit(static_cast<int>(activation), [&]<class Row>(Row) {
    const auto [value, slope, curvature] = Row::template at<FormulaMath>(v);
    formulas = {value.array(), slope.array(), curvature.array()};
    if constexpr (requires { Row::template slope_from<FormulaMath>(v); }) {
      formulas.slope_from_value = Row::template slope_from<FormulaMath>(v).text;
    }
  });
  return formulas;
}

}  // namespace chanwise
