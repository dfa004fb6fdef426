#include "core/line.h"

#include <charconv>
#include <utility>

#include "chanwise/error.h"

namespace chanwise {

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = text.find(separator); end != std::string_view::npos; end = text.find(separator)) {
    parts.push_back(text.substr(0, end));
    text.remove_prefix(end + 1);
  }
  parts.push_back(text);
  return parts;
}

std::string lowered(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return lower;
}

std::string plain_text(std::string_view text) {
  static constexpr std::pair<std::string_view, std::string_view> spellings[] = {
      {"\r\n", "\n"},  {"\r", "\n"},    {"\t", " "},     {"\u00a0", " "}, {"\u2007", " "},
      {"\u2009", " "}, {"\u202f", " "}, {"\u3000", " "}, {"\u200b", ""},  {"\ufeff", ""},
      {"\u00d7", "x"}, {"\u2212", "-"}, {"\u2013", "-"}, {"\u2192", "->"}};
  std::string plain;
  plain.reserve(text.size());
  while (!text.empty()) {
    if (text.starts_with("\x1b[")) {
      text.remove_prefix(std::min(text.find_first_not_of("0123456789;", 2), text.size()));
      if (text.starts_with('m') || text.starts_with('K')) text.remove_prefix(1);
      continue;
    }
    const bool is_plain = text[0] >= ' ' && text[0] <= '~';
    const auto* const found =
        is_plain ? std::end(spellings)
                 : std::ranges::find_if(spellings, [&](const auto& one) { return text.starts_with(one.first); });
    const auto [given, meant] = found == std::end(spellings) ? std::pair(text.substr(0, 1), text.substr(0, 1)) : *found;
    plain += meant;
    text.remove_prefix(given.size());
  }
  return lowered(plain);
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view blanks = " \t\r";
  text = text.substr(0, text.find_last_not_of(blanks) + 1);
  return text.substr(std::min(text.find_first_not_of(blanks), text.size()));
}

std::vector<std::string_view> lines_of(std::string_view text) {
  constexpr std::string_view mark = "\xEF\xBB\xBF";
  if (text.starts_with(mark)) text.remove_prefix(mark.size());
  std::vector<std::string_view> lines = split(text, '\n');
  std::ranges::transform(lines, lines.begin(), trimmed);
  return lines;
}

void Field::fail(std::string_view cause) const {
  throw InvalidArgument("'" + key + "=" + value + "': " + std::string(cause));
}

Dims Field::integers(std::string_view text, char separator) const {
  Dims values;
  for (const std::string_view part : split(text, separator)) {
    std::int64_t number = 0;
    const auto [end, error] = std::from_chars(part.data(), part.data() + part.size(), number);
    if (error == std::errc::result_out_of_range) fail("the number is too large");
    if (error != std::errc{} || end != part.data() + part.size()) {
      fail("'" + std::string(part) + "' is not a whole number");
    }
    if (values.size() == Dims::capacity)
      fail("too many numbers, as there may be " + std::to_string(Dims::capacity) + " axes");
    values.push_back(number);
  }
  return values;
}

std::int64_t Field::integer() const {
  const Dims values = integers();
  if (values.size() != 1) fail("expected one number");
  return values[0];
}

double Field::real() const {
  double number = 0;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), number);
  if (error != std::errc{} || end != value.data() + value.size()) fail("expected a number");
  return number;
}

std::string real_text(double number) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.data(), text.data() + text.size(), number).ptr};
}

std::size_t Field::index_in(Names names) const {
  if (const auto found = std::ranges::find(names, value); found != names.end()) return found - names.begin();
  std::string expected = "expected one of:";
  for (const std::string_view name : names) expected.append(" ").append(name);
  fail(expected);
}

std::string number_word(std::string_view key, std::int64_t number) {
  return " " + std::string(key) + "=" + std::to_string(number);
}

}  // namespace chanwise
