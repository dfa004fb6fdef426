// The names, words and text that problem lines and tuning files are made of.
#pragma once

#include <array>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chanwise/tensor.h"
#include "core/activation.h"

namespace chanwise {

using Names = std::span<const std::string_view>;

inline constexpr std::array<std::string_view, 12> dtype_names{"float16", "bfloat16", "float32", "float64",
                                                              "int32",   "int8",     "uint8",   "int16",
                                                              "uint16",  "uint32",   "int64",   "uint64"};
inline constexpr std::array<std::string_view, 2> flag_names{"no", "yes"};
inline constexpr std::array<std::string_view, 2> direction_names{"forward", "backward"};
inline constexpr std::array<std::string_view, 4> convolution_pass_names{"forward", "grad_input", "grad_weight",
                                                                        "backward"};
inline constexpr std::array<std::string_view, 2> convolution_mode_names{"correlation", "convolution"};
inline constexpr std::array<std::string_view, 2> layout_names{"first", "last"};
inline constexpr std::array<std::string_view, 4> padding_mode_names{"zeros", "reflect", "replicate", "circular"};

/// In bytes. The longest line of a real problem has some hundreds.
inline constexpr std::size_t line_limit = 4096;
/// Of a list of problems or a tuning file, in bytes. That is room for some hundred thousand entries.
inline constexpr std::size_t text_limit = std::size_t{64} << 20;

/// The name of an enumerator, given all its type's names in order.
template <class Enum>
std::string name_of(Enum value, Names names) {
  const auto index = static_cast<std::size_t>(value);
  return std::string(index < names.size() ? names[index] : "?");
}

/// One key=value field. Its errors quote it.
struct Field {
  std::string key;
  std::string value;

  [[noreturn]] void fail(std::string_view cause) const;

  /// `text`, a part of the value, as integers between separators.
  [[nodiscard]] Dims integers(std::string_view text, char separator) const;
  [[nodiscard]] Dims integers(char separator = 'x') const { return integers(value, separator); }
  [[nodiscard]] std::int64_t integer() const;
  [[nodiscard]] double real() const;

  template <class Enum>
  [[nodiscard]] Enum one_of(Names names) const {
    return static_cast<Enum>(index_in(names));
  }

 private:
  [[nodiscard]] std::size_t index_in(Names names) const;
};

/// " KEY=NUMBER".
std::string number_word(std::string_view key, std::int64_t number);

/// The shortest text from which `Field::real` gets the same number back.
std::string real_text(double number);

std::vector<std::string_view> split(std::string_view text, char separator);

/// With ASCII's capitals in lower case, whatever the locale.
std::string lowered(std::string_view text);

/// In lower case, without a terminal's colours, and with ASCII in place of the spaces, dashes, arrows and
/// multiplication signs of word processors. Each line ends with \n alone.
std::string plain_text(std::string_view text);

/// Without white space at its ends.
std::string_view trimmed(std::string_view text);

/// Without a byte-order mark and without white space at their ends. There is always at least one.
std::vector<std::string_view> lines_of(std::string_view text);

}  // namespace chanwise
