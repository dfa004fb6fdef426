// What an operator draws its random problems with.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <sstream>
#include <string_view>
#include <utility>
#include <vector>

#include "core/line.h"
#include "core/view.h"

namespace chanwise {

// Only smooth activations are differentiated: beside a kink, one rounding would change the result altogether.
inline bool is_smooth(Activation activation) { return traits_of(activation).is_smooth; }

// The standard's distributions differ between libraries, but its engines do not.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : engine_(seed) {}

  std::int64_t between(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(engine_() % static_cast<std::uint64_t>(most - least + 1));
  }
  bool one_in(int count) { return between(1, count) == 1; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

/// Writes the fields of a line, which need not be valid.
class Draw {
 public:
  Dice form;  // decides what kernels compile in
  Dice size;  // and the rest
  std::ostringstream text;

  bool maybe(int one_in, std::string_view words) {
    const bool wanted = form.one_in(one_in);
    if (wanted) text << ' ' << words;
    return wanted;
  }

  std::string_view pick(std::string_view key, std::initializer_list<std::string_view> values) {
    const std::string_view value = form.among(values);
    text << ' ' << key << '=' << value;
    return value;
  }

  Activation pick_activation(bool (*fits)(Activation)) {
    std::vector<Activation> choices;
    for (std::size_t index = 0; index < activation_names.size(); ++index) {
      if (fits(static_cast<Activation>(index))) choices.push_back(static_cast<Activation>(index));
    }
    const Activation activation = choices[form.between(0, std::ssize(choices) - 1)];
    text << " activation=" << name_of(activation, activation_names);
    return activation;
  }

  // One value for all axes, or one for each.
  Dims per_axis(std::string_view key, int rank, std::initializer_list<std::int64_t> choices) {
    const bool alike = !form.one_in(3);
    Dims values;
    for (int axis = 0; axis < rank; ++axis) values.push_back(alike && axis > 0 ? values[0] : form.among(choices));
    text << ' ' << key << '=' << join(values);
    return values;
  }

  // Extents that allow whole vectors are as likely as any others together.
  std::int64_t extent(std::int64_t most) {
    return size.one_in(2) ? 4 * size.between(1, most / 4) : size.between(1, size.one_in(4) ? 4 : most);
  }

  std::int64_t channels() { return form.among({1, 2, 3, 5, 8, 12, 16, 17, 24, 32, 40, 67}); }
  std::int64_t images() { return size.one_in(50) ? 0 : size.among({1, 1, 2, 3, 5, 17}); }

  void input(int rank) {
    text << " input=" << images() << 'x' << channels();
    for (int axis = 0; axis < rank; ++axis) text << 'x' << extent(rank == 1 ? 700 : rank == 2 ? 72 : 16);
  }

  void floating_type() {
    pick("dtype", {"float16", "float16", "bfloat16", "bfloat16", "float32", "float32", "float64"});
  }

  void padding(const Dims& taps) {
    const bool centred = form.one_in(2);
    for (const char* separator = " padding="; const std::int64_t count : taps) {
      text << std::exchange(separator, "x") << (centred ? count / 2 : form.between(0, count)) << ':'
           << (centred ? count / 2 : form.between(0, count));
    }
  }

  void steps(std::string_view key, int rank) {
    if (form.one_in(3)) per_axis(key, rank, {1, 2, 2, 3, 4, 9});
  }
};

}  // namespace chanwise
