#include "runtime/sources.h"

#include <algorithm>
#include <array>
#include <stdexcept>

namespace chanwise {
namespace {

// Every new plan spells out its kernels' constants, so this makes no temporaries.
struct Declaration {
  std::string& text;
  std::string_view name;

  void add(std::string_view kind, std::string_view value) const {
    text.append(kind).append(name).append(" = ").append(value).append(";\n");
  }
  void operator()(int value) const { add("constexpr int ", std::to_string(value)); }
  void operator()(bool value) const { add("constexpr bool ", value ? "true" : "false"); }
  void operator()(DType value) const {
    constexpr std::array types{"chanwise::Float16", "chanwise::BFloat16", "float", "double",        "int",
                               "signed char",       "unsigned char",      "short", "chanwise::u16", "chanwise::u32",
                               "long long",         "chanwise::u64"};
    add("using ", types.at(static_cast<std::size_t>(value)));
  }
};

void collect_includes(std::string_view text, std::vector<SourceFile>& found) {
  constexpr std::string_view directive = "#include \"";
  for (auto at = text.find(directive); at != std::string_view::npos; at = text.find(directive, at)) {
    at += directive.size();
    const std::string_view path = text.substr(at, text.find('"', at) - at);
    if (std::ranges::find(found, path, &SourceFile::path) != found.end()) continue;
    const auto sources = embedded_sources();
    const auto source = std::ranges::find(sources, path, &SourceFile::path);
    if (source == sources.end()) throw std::logic_error("kernel source " + std::string(path) + " is not embedded");
    found.push_back(*source);
    collect_includes(source->text, found);
  }
}

}  // namespace

std::string translation_unit(const Kernel& kernel) {
  std::string text = "#include \"device/types.h\"\n";
  for (const Constant& constant : kernel.constants) std::visit(Declaration{text, constant.name}, constant.value);
  return text + "#include \"" + std::string(kernel.file) + "\"\n";
}

std::string identity(const Kernel& kernel) { return std::string(kernel.entry) + '\n' + translation_unit(kernel); }

std::vector<SourceFile> included_sources(std::string_view text) {
  std::vector<SourceFile> found;
  collect_includes(text, found);
  return found;
}

std::string with_included_texts(std::string_view source) {
  std::string texts = std::string(source) + '\0';
  for (const SourceFile& file : included_sources(source)) texts.append(file.text).push_back('\0');
  return texts;
}

}  // namespace chanwise
