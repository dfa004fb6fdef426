// The key=value fields of a problem line. An operator lists its fields once, and that list reads, writes and hashes
// them.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "chanwise/error.h"
#include "chanwise/window.h"
#include "core/line.h"
#include "core/view.h"

namespace chanwise {

/// Each method stands for one field and the value that it is about. Reading, the field replaces the value if the line
/// has it. Writing, the value becomes a field unless it is the usual one.
class Fields {
 public:
  enum class Mode : std::uint8_t { reading, writing, hashing };

  explicit Fields(Mode mode) : mode_(mode) {}
  /// Reads fields in any order and letter case. The `views` take the place of those that would describe them.
  explicit Fields(std::string_view line, std::span<const NamedView> views = {});

  [[nodiscard]] bool is_writing() const { return mode_ == Mode::writing; }
  [[nodiscard]] const std::string& operator_name() const { return operator_name_; }
  [[nodiscard]] const std::vector<Field>& all() const { return fields_; }
  [[nodiscard]] std::size_t hash() const { return hash_; }
  [[nodiscard]] const Field* find(std::string_view key) const;
  [[nodiscard]] bool has_view(std::string_view name) const;

  template <class Value>
  void choice(std::string_view key, Value& value, Names names,
              std::optional<std::type_identity_t<Value>> usual = Value{}) {
    if (const Field* field = take(key)) value = field->one_of<Value>(names);
    if (is_writing() && static_cast<std::size_t>(value) >= names.size())
      throw InvalidArgument(std::string(key) + " has an unknown value");
    if (is_writing() && value != usual) write(key, name_of(value, names));
    mix(static_cast<std::size_t>(value));
  }
  void flag(std::string_view key, bool& value) { choice(key, value, flag_names); }
  void real(std::string_view key, double& value, double usual);
  /// One number for each axis, or one for all.
  void per_axis(std::string_view key, Dims& values, std::int64_t usual);
  /// "valid", or for each axis a number or before:after. If "same" is allowed, it leaves both lists empty.
  void padding(Dims& before, Dims& after, bool allows_same = false);
  void window(Window& window, bool allows_same = false);

  // The next ones describe operands. `known` is what their views say, and empty if they have none yet.

  /// The line needs this field unless the sizes are known.
  Dims sizes(std::string_view key, const Dims& known);
  std::optional<std::int64_t> count(std::string_view key, std::optional<std::int64_t> known, std::int64_t least);
  std::int64_t required_count(std::string_view key, std::optional<std::int64_t> known, std::int64_t least);
  DType dtype(std::string_view key, const View& known, DType usual);
  /// Unless the caller has given the view, it is `usual` but for the fields NAME.strides and NAME.alignment.
  void view(std::string_view name, View& view, const View& usual);
  /// The same for an operand that NAME=yes asks for.
  void view(std::string_view name, std::optional<View>& view, const View& usual);

  /// Blames the field, if the line has it, unless the condition holds.
  void require(std::string_view key, bool condition, std::string_view cause) const;
  /// Throws at the first key that is not among `keys`, which are separated by spaces, before a mistyped field can cause
  /// another error by its absence. Keys with a dot are left to `finish`.
  void expect_keys(std::string_view keys) const;
  /// Throws unless the operand is valid, with the dtype and sizes of its usual view.
  void check(const Operand& operand) const;
  /// Throws if a field was never read.
  void finish() const;

 private:
  const Field* take(std::string_view key);
  void write(std::string_view key, std::string value);
  void write_per_axis(std::string_view key, const std::vector<std::string>& items, std::string_view usual);
  void mix(std::size_t value) { hash_ = 31 * hash_ + value; }

  Mode mode_ = Mode::reading;
  std::string operator_name_;
  std::vector<Field> fields_;
  std::vector<bool> taken_;
  std::span<const NamedView> views_;
  std::vector<std::pair<std::string, View>> usual_views_;
  std::size_t hash_ = 0;
};

}  // namespace chanwise
