#include "runtime/rtc.h"

#include <algorithm>
#include <memory>
#include <system_error>
#include <utility>

#include "core/line.h"
#include "runtime/sources.h"

namespace chanwise {

Rtc::Rtc(SharedLibrary library, std::string name, std::string target)
    : library_(std::move(library)), name_(std::move(name)), target_(std::move(target)) {
  prefix_ = lowered(name_);
  call("Version", &major_, &minor_);

  // Neither tells its patch level, but the size of its file sets patches apart.
  std::error_code ignored;
  file_bytes_ = std::filesystem::file_size(path(), ignored);
}

std::string Rtc::version() const { return std::to_string(major_) + '.' + std::to_string(minor_); }

std::string Rtc::cache_key(const std::string& source) const {
  std::string key;
  const auto add = [&](std::string_view part) { key.append(part).push_back('\0'); };
  add(name_ + ' ' + version() + ' ' + std::to_string(file_bytes_));
  for (const std::string& option : options()) add(option);
  return key + with_included_texts(source);
}

Rtc::Output Rtc::run(const std::string& source, const std::string& product) const {
  std::vector<const char*> texts;
  std::vector<const char*> paths;
  for (const SourceFile& file : included_sources(source)) {
    texts.push_back(file.text.data());
    paths.push_back(file.path.data());
  }
  struct Program* program = nullptr;
  call("CreateProgram", &program, source.c_str(), "kernel.cu", static_cast<int>(texts.size()), texts.data(),
       paths.data());
  const std::unique_ptr<Program*, int (*)(Program**)> owner(&program, function<int(Program**)>("DestroyProgram"));

  const std::vector<std::string> words = options();
  std::vector<const char*> arguments(words.size());
  std::ranges::transform(words, arguments.begin(), &std::string::c_str);
  const int result = function<int(Program*, int, const char**)>("CompileProgram")(
      program, static_cast<int>(arguments.size()), arguments.data());

  const auto fetch = [&](const std::string& what) {
    std::size_t size = 0;
    call("Get" + what + "Size", program, &size);
    std::string bytes(size, '\0');
    if (size > 0) call("Get" + what, program, bytes.data());
    return bytes;
  };
  std::string report = fetch("ProgramLog");
  std::erase(report, '\0');
  if (result != 0) {
    throw DeviceError(name_ + ' ' + version() + " (" + path().string() + ") failed with " + error_name(result) +
                      " for " + target_ + ":\n" + report + "\nThe source was:\n" + source);
  }
  return {.code = fetch(product), .report = std::move(report)};
}

std::string Rtc::error_name(int result) const { return function<const char*(int)>("GetErrorString")(result); }

}  // namespace chanwise
