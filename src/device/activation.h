// The activations, for GPU kernels, CPU kernels and the frameworks' derivatives. The float64 references have their own.
//
// A row has `traits`, and `at(v)`, of which the compiler keeps the part that is used. It may also have:
//   quantized(v, step)  value(v * step) / step, which lets int8 take it
//   slope_from(value)   which spares a backward pass the computation of v
// Each is written once for any arithmetic `M`. That has a type `Value`, which is a number, a vector or a formula, its
// `Real` for constants, and the functions where, sigmoid, exponential, reciprocal and, in float64, erfc.
#pragma once

#include "device/types.h"

namespace chanwise::activations {

struct Traits {
  const char* name;        // PyTorch's, by which chanwise.torch finds the function and the layer
  bool is_clamp = false;   // whether it only keeps v within bounds
  bool is_smooth = false;  // whether its slope has no jump
  bool keeps_zero = true;  // whether its value at 0 is 0
};

/// A value that is NaN for a NaN, and its first two derivatives. At a corner they are PyTorch's.
template <class M>
struct Curve {
  typename M::Value value, slope, curvature;
};

template <class M>
using Value = const typename M::Value&;
template <class M>
using Real = typename M::Real;

template <class M, class Bound>
constexpr auto clamp(Value<M> v, const Bound& low, const Bound& high) {
  const auto raised = M::where(v < low, low, v);
  return M::where(high < raised, high, raised);
}

struct Identity {
  static constexpr Traits traits{.name = "identity", .is_smooth = true};
  template <class M>
  static constexpr Curve<M> at(Value<M> v) {
    return {v, 1, 0};
  }
  template <class M>
  static constexpr auto quantized(Value<M> v, Real<M> /*step*/) {
    return v;
  }
};

struct Relu {
  static constexpr Traits traits{.name = "relu", .is_clamp = true};
  template <class M>
  static constexpr Curve<M> at(Value<M> v) {
    return {M::where(v < 0, 0, v), slope_from<M>(v), 0};
  }
  template <class M>
  static constexpr auto quantized(Value<M> v, Real<M> /*step*/) {
    return at<M>(v).value;
  }
  template <class M>
  static constexpr auto slope_from(Value<M> value) {
    return M::where(value > 0, 1, 0);
  }
};

struct Sigmoid {
  static constexpr Traits traits{.name = "sigmoid", .is_smooth = true, .keeps_zero = false};
  template <class M>
  static constexpr Curve<M> at(Value<M> v) {
    const auto s = M::sigmoid(v), slope = s * M::sigmoid(-v);
    return {s, slope, slope * (1 - 2 * s)};
  }
  template <class M>
  static constexpr auto slope_from(Value<M> value) {
    return value * (1 - value);
  }
};

struct Hswish {
  static constexpr Traits traits{.name = "hswish"};
  template <class M>
  static constexpr Curve<M> at(Value<M> v) {
    constexpr Real<M> sixth = Real<M>{1} / 6;
    return {M::where(v >= 3, v, v * M::where(v < -3, 0, v + 3) * sixth),
            M::where(v < -3, 0, M::where(v > 3, 1, (2 * v + 3) * sixth)),
            M::where(v < -3, 0, M::where(v > 3, 0, 2 * sixth))};
  }
  template <class M>
  static constexpr auto quantized(Value<M> v, Real<M> step) {
    return v * clamp<M>(v * (step * (Real<M>{1} / 6)) + Real<M>{0.5}, 0, 1);
  }
};

struct Silu {
  static constexpr Traits traits{.name = "silu", .is_smooth = true};
  template <class M>
  static constexpr Curve<M> at(Value<M> v) {
    const auto s = M::sigmoid(v);
    return {v * s, s * (1 + v * (1 - s)), s * (1 - s) * (2 + v * (1 - 2 * s))};
  }
};

template <int Low, int High>
struct Clamp {
  template <class M>
  static constexpr Curve<M> at(Value<M> v) {
    return {clamp<M>(v, Low, High), slope_from<M>(v), 0};
  }
  template <class M>
  static constexpr auto slope_from(Value<M> value) {
    return M::where(value > Low, M::where(value < High, 1, 0), 0);
  }
};

struct Relu6 : Clamp<0, 6> {
  static constexpr Traits traits{.name = "relu6", .is_clamp = true};
  template <class M>
  static constexpr auto quantized(Value<M> v, Real<M> step) {
    return clamp<M, typename M::Value>(v, 0, 6 * M::reciprocal(step));
  }
};

struct Hardtanh : Clamp<-1, 1> {
  static constexpr Traits traits{.name = "hardtanh", .is_clamp = true};
};

struct LeakyRelu {
  static constexpr Traits traits{.name = "leaky_relu"};
  template <class M>
  static constexpr Curve<M> at(Value<M> v) {
    const auto slope = M::where(v > 0, 1, Real<M>(0.01));
    return {v * slope, slope, 0};
  }
};

struct Gelu {
  static constexpr Traits traits{.name = "gelu", .is_smooth = true};
  template <class M>
  static constexpr Curve<M> at(Value<M> v) {
    const auto bell = M::exponential(v * v * Real<M>{-0.5});
    const auto below = normal_distribution<M>(v, bell), density = bell * Real<M>(0.39894228040143267794);
    return {v * below, below + v * density, density * (2 - v * v)};
  }

  /// The probability of less than v, given exp(-v * v / 2). In float32 the tail beyond |v| is that times a polynomial
  /// in t, which is a least-squares fit with a relative error of at most 2.6e-7 up to |v| = 14.
  template <class M>
  static constexpr auto normal_distribution(Value<M> v, Value<M> bell) {
    if constexpr (is_same<Real<M>, double>) {
      return 0.5 * M::erfc(v * -0.70710678118654752440);
    } else {
      const auto t = M::reciprocal(1 + 0.3125F * M::where(v < 0, -v, v));
      const auto high = ((0.0358523279F * t - 0.137959063F) * t + 0.144007102F) * t - 0.00779959746F;
      const auto all = (((high * t + 0.107077621F) * t + 0.109187223F) * t + 0.12497659F) * t + 0.124657914F;
      const auto tail = all * t * bell;
      return M::where(v < 0, tail, 1 - tail);
    }
  }
};

/// (1 + tanh(u / 2)) / 2 is sigmoid(u).
struct GeluTanh {
  static constexpr Traits traits{.name = "gelu_tanh", .is_smooth = true};
  template <class M>
  static constexpr Curve<M> at(Value<M> v) {
    constexpr Real<M> linear = 1.59576912160573071176, cubic = linear * 0.044715;  // the first is sqrt(8 / pi)
    const auto s = M::sigmoid(v * (linear + cubic * v * v)), spread = s * (1 - s);
    const auto rate = linear + 3 * cubic * v * v;
    return {v * s, s + spread * v * rate, spread * (2 * rate + v * (rate * rate * (1 - 2 * s) + 6 * cubic * v))};
  }
};

template <class... Rows>
struct Table {
  static constexpr int size = sizeof...(Rows);
  static constexpr Traits traits[] = {Rows::traits...};

  /// Calls `use` with the row of that number.
  template <class Use>
  static constexpr void visit(int number, const Use& use) {
    ((number-- == 0 ? use(Rows{}) : void()), ...);
  }
};

/// In the order of the public enum Activation.
using All = Table<Identity, Relu, Sigmoid, Hswish, Silu, Relu6, Hardtanh, LeakyRelu, Gelu, GeluTanh>;

template <int Number, class First, class... Others>
constexpr auto row_of(Table<First, Others...> /*table*/) {
  if constexpr (Number == 0) {
    return First{};
  } else {
    return row_of<Number - 1>(Table<Others...>{});
  }
}
template <int Number>
using Row = decltype(row_of<Number>(All{}));

template <class Row, class M>
inline constexpr bool takes_int8 = requires { &Row::template quantized<M>; };

}  // namespace chanwise::activations
