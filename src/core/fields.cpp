#include "core/fields.h"

#include <algorithm>
#include <utility>

#include "chanwise/error.h"
#include "core/checked.h"

namespace chanwise {
namespace {

[[noreturn]] void lacks(std::string_view key) {
  throw InvalidArgument("the problem line has no " + std::string(key) + "=");
}

std::int64_t on_axis(const Dims& values, std::size_t axis) {
  return values.empty() ? 0 : values[std::min(axis, values.size() - 1)];
}

}  // namespace

Fields::Fields(std::string_view line, std::span<const NamedView> views) : views_(views) {
  if (line.size() > line_limit) {
    throw InvalidArgument("a problem line may have " + std::to_string(line_limit) + " bytes, but this one has " +
                          std::to_string(line.size()));
  }
  std::string plain = plain_text(line);
  std::ranges::replace_if(plain, [](char letter) { return letter >= '\n' && letter <= '\r'; }, ' ');
  for (const std::string_view item : split(plain, ' ')) {
    if (item.empty()) continue;
    if (operator_name_.empty()) {
      operator_name_ = item;
      continue;
    }
    const std::size_t equals = item.find('=');
    if (equals == std::string::npos) {
      throw InvalidArgument("'" + std::string(item) + "': expected key=value, with no spaces");
    }
    Field field{.key = std::string(item.substr(0, equals)), .value = std::string(item.substr(equals + 1))};
    if (find(field.key) != nullptr) field.fail("the key is given twice");
    fields_.push_back(std::move(field));
  }
  if (operator_name_.empty()) throw InvalidArgument("the problem line is empty");
  taken_.resize(fields_.size());
}

const Field* Fields::find(std::string_view key) const {
  const auto found = std::ranges::find(fields_, key, &Field::key);
  return mode_ == Mode::reading && found != fields_.end() ? &*found : nullptr;
}

bool Fields::has_view(std::string_view name) const { return std::ranges::count(views_, name, &NamedView::name) > 0; }

const Field* Fields::take(std::string_view key) {
  const Field* const field = find(key);
  if (field != nullptr) taken_[field - fields_.data()] = true;
  return field;
}

void Fields::write(std::string_view key, std::string value) {
  fields_.push_back({.key = std::string(key), .value = std::move(value)});
}

// Equal items are written once.
void Fields::write_per_axis(std::string_view key, const std::vector<std::string>& items, std::string_view usual) {
  if (items.empty()) return;
  const bool equal = std::ranges::count(items, items[0]) == std::ssize(items);
  std::string text = items[0];
  for (std::size_t axis = 1; axis < items.size() && !equal; ++axis) text += "x" + items[axis];
  if (text != usual) write(key, std::move(text));
}

void Fields::real(std::string_view key, double& value, double usual) {
  if (const Field* field = take(key)) value = field->real();
  if (is_writing() && value != usual) write(key, real_text(value));
  mix(std::hash<double>{}(value));
}

void Fields::per_axis(std::string_view key, Dims& values, std::int64_t usual) {
  if (const Field* field = take(key)) values = field->integers();
  mix(hash_of(values, 0));
  if (!is_writing()) return;
  std::vector<std::string> items;
  for (const std::int64_t value : values) items.push_back(std::to_string(value));
  write_per_axis(key, items, std::to_string(usual));
}

void Fields::padding(Dims& before, Dims& after, bool allows_same) {
  if (const Field* field = take("padding"); field != nullptr && field->value != "valid") {
    if (allows_same && field->value == "same") return;
    for (const std::string_view item : split(field->value, 'x')) {
      const Dims ends = field->integers(item, ':');
      if (ends.size() > 2) field->fail("expected before:after on each axis");
      before.push_back(ends[0]);
      after.push_back(ends[ends.size() - 1]);
    }
  }
  mix(hash_of(before, 0));
  if (!is_writing()) return;
  std::vector<std::string> items;
  for (std::size_t axis = 0; axis < std::max(before.size(), after.size()); ++axis) {
    const Dims ends{on_axis(before, axis), on_axis(after, axis)};
    items.push_back(ends[0] == ends[1] ? std::to_string(ends[0]) : join(ends, ':'));
  }
  write_per_axis("padding", items, "0");
}

void Fields::window(Window& window, bool allows_same) {
  per_axis("stride", window.stride, 1);
  per_axis("dilation", window.dilation, 1);
  padding(window.pad_before, window.pad_after, allows_same);
}

Dims Fields::sizes(std::string_view key, const Dims& known) {
  if (is_writing()) write(key, join(known));
  const Field* const field = take(key);
  if (field == nullptr && known.empty()) lacks(key);
  if (field == nullptr) return known;
  if (!known.empty() && field->integers() != known) field->fail("the operands say " + join(known));
  return field->integers();
}

std::optional<std::int64_t> Fields::count(std::string_view key, std::optional<std::int64_t> known, std::int64_t least) {
  if (is_writing() && known) write(key, std::to_string(*known));
  const Field* const field = take(key);
  if (field == nullptr) return known;
  const std::int64_t number = field->integer();
  if (number < least) field->fail("must be at least " + std::to_string(least));
  if (number > size_limit) field->fail("the number is too large");
  if (known && number != *known) field->fail("the operands say " + std::to_string(*known));
  return number;
}

std::int64_t Fields::required_count(std::string_view key, std::optional<std::int64_t> known, std::int64_t least) {
  if (const auto number = count(key, known, least)) return *number;
  lacks(key);
}

DType Fields::dtype(std::string_view key, const View& known, DType usual) {
  DType dtype = known.sizes.empty() ? usual : known.dtype;
  choice(key, dtype, dtype_names, usual);
  if (!known.sizes.empty()) require(key, dtype == known.dtype, "the operands say " + name_of(known.dtype, dtype_names));
  return dtype;
}

void Fields::view(std::string_view name, View& view, const View& usual) {
  usual_views_.emplace_back(name, usual);
  if (has_view(name)) return;
  const std::string strides = std::string(name) + ".strides", alignment = std::string(name) + ".alignment";
  if (is_writing()) {
    if (view.strides != usual.strides) write(strides, join(view.strides, ','));
    if (view.alignment != usual.alignment) write(alignment, std::to_string(view.alignment));
    return;
  }
  view = usual;
  if (const Field* field = take(strides)) view.strides = field->integers(',');
  if (const Field* field = take(alignment)) {
    if (field->integer() < 1 || field->integer() > max_alignment) field->fail("expected 1 to 16 bytes");
    view.alignment = static_cast<int>(field->integer());
  }
}

void Fields::view(std::string_view name, std::optional<View>& view, const View& usual) {
  bool present = view.has_value();
  flag(name, present);
  if (present) this->view(name, made(view), usual);
}

void Fields::require(std::string_view key, bool condition, std::string_view cause) const {
  if (const Field* field = condition ? nullptr : find(key)) field->fail(cause);
}

void Fields::expect_keys(std::string_view keys) const {
  const std::vector<std::string_view> known = split(keys, ' ');
  for (const Field& field : fields_) {
    if (field.key.find('.') == std::string::npos && std::ranges::count(known, field.key) == 0) {
      field.fail("unknown key; expected one of: " + std::string(keys));
    }
  }
}

void Fields::check(const Operand& operand) const {
  const auto found = std::ranges::find(usual_views_, operand.name, &std::pair<std::string, View>::first);
  const View& usual = found != usual_views_.end() ? found->second : *operand.view;
  expect(operand, usual.dtype, usual.sizes);
}

void Fields::finish() const {
  for (std::size_t index = 0; index < fields_.size(); ++index) {
    if (!taken_[index]) fields_[index].fail("unknown key for this pass and these operands");
  }
}

}  // namespace chanwise
