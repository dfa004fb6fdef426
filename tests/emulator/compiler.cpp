#include "emulator/compiler.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>
#include <stdexcept>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "runtime/matrix_cores.h"
#include "runtime/once_map.h"
#include "runtime/sources.h"

namespace chanwise::emulator {
namespace {

namespace fs = std::filesystem;

/// The first hides src/device/ptx.cuh.
constexpr std::array include_folders{CHANWISE_ROOT "/tests/emulator/include", CHANWISE_ROOT "/src",
                                     CHANWISE_ROOT "/tests"};

// With g++ 12, -Og compiles a banded kernel in 0.5 s. -O0 takes 0.3 s but runs index arithmetic at half the speed;
// -O2 takes 0.9 s and runs only a sixth faster.
// Hidden visibility keeps a kernel's inline functions its own: other variants and the planners use the same names.
constexpr std::array options{"-std=c++20", "-Og",     "-fPIC",     "-fvisibility=hidden",
                             "-fno-plt",   "-shared", "-nostdlib", "-pipe"};

std::string read_file(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

std::string read_source(std::string_view path) {
  for (const fs::path folder : include_folders) {
    if (fs::exists(folder / path)) return read_file(folder / path);
  }
  throw std::runtime_error("kernel source " + std::string(path) + " does not exist");
}

/// `text`, then that of each file that it includes, directly or not, and that has not been seen.
std::string with_includes(const std::string& text, std::set<std::string>& seen) {
  constexpr std::string_view directive = "#include \"";
  std::string all = text;
  for (auto at = text.find(directive); at != std::string::npos; at = text.find(directive, at)) {
    at += directive.size();
    const std::string path = text.substr(at, text.find('"', at) - at);
    if (seen.insert(path).second) all += with_includes(read_source(path), seen);
  }
  return all;
}

/// The parenthesised arguments of the __launch_bounds__ before the entry's name. C++ has no way to ask for them.
std::string launch_bounds(const std::string& text, const std::string& entry) {
  constexpr std::string_view keyword = "__launch_bounds__";
  for (auto at = text.find(keyword); at != std::string::npos; at = text.find(keyword, at)) {
    at += keyword.size();
    auto end = at;
    for (int depth = 0; end < text.size() && (end == at || depth > 0); ++end) {
      depth += (text[end] == '(') - (text[end] == ')');
    }
    if (text.find(entry + "(", end) == text.find_first_not_of(" \n", end)) return text.substr(at, end - at);
  }
  return "()";
}

/// The line that opens the first namespace, in which the entry and its bounds can be named.
std::string namespace_opening(const std::string& text) {
  const auto at = text.find("\nnamespace ");
  return at == std::string::npos ? "namespace chanwise {" : text.substr(at + 1, text.find('{', at) - at);
}

std::string host_source(const Kernel& kernel, bool for_amd) {
  const std::string text = read_source(kernel.file);
  const std::string entry(kernel.entry);
  std::ostringstream source;
  source << (for_amd ? "#define __HIP__\n" : "") << twin_lanes_macro(kernel) << "#include \"emulator/dialect.h\"\n"
         << "#include \"emulator/entry.h\"\n"
         << translation_unit(kernel) << namespace_opening(text) << "\n"
         << "extern \"C\" [[gnu::visibility(\"default\")]] const chanwise::emulator::Entry chanwise_entry =\n"
         << "    chanwise::emulator::EntryOf<" << entry << ">::bounded_by" << launch_bounds(text, entry) << ";\n"
         << "}\n";
  return source.str();
}

std::string cache_key(const std::string& source) {
  std::set<std::string> seen;
  std::string text = CHANWISE_COMPILER __VERSION__ + with_includes(source, seen);
  for (const char* option : options) text += option;
  return std::to_string(std::hash<std::string>{}(text));
}

/// Whether the command succeeded. Its errors go to `log`.
bool spawn(std::vector<std::string> command, const fs::path& log) {
  std::vector<char*> arguments;
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0644);
  pid_t child = 0;
  const int error = posix_spawn(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), "cannot start " + command[0]);

  int status = 0;
  while (waitpid(child, &status, 0) < 0) {
    if (errno != EINTR) throw std::system_error(errno, std::generic_category(), "cannot wait for " + command[0]);
  }
  return status == 0;
}

/// A folder of one's own inside the cache, from which a rename publishes a file whole.
class Scratch {
 public:
  Scratch() {
    fs::create_directories(CHANWISE_KERNEL_CACHE);
    if (!mkdtemp(path_.data())) throw std::system_error(errno, std::generic_category(), "cannot create " + path_);
  }
  ~Scratch() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  fs::path operator/(const char* name) const { return fs::path(path_) / name; }

 private:
  std::string path_ = CHANWISE_KERNEL_CACHE "/scratch-XXXXXX";
};

fs::path cached_object(const Kernel& kernel, bool for_amd) {
  const std::string source = host_source(kernel, for_amd);
  const std::string key = cache_key(source);
  fs::path object = fs::path(CHANWISE_KERNEL_CACHE) / (std::string(kernel.entry) + "-" + key + ".so");
  if (fs::exists(object)) return object;

  const Scratch scratch;
  std::ofstream(scratch / "kernel.cpp") << source;
  std::vector<std::string> command{CHANWISE_COMPILER, scratch / "kernel.cpp", "-o", scratch / "kernel.so"};
  command.insert(command.end(), options.begin(), options.end());
  for (const std::string folder : include_folders) command.push_back("-I" + folder);
  if (!spawn(command, scratch / "log")) {
    throw std::runtime_error("cannot compile this kernel:\n" + source + read_file(scratch / "log"));
  }
  // A file that was saved during the compile would leave the object under the key of other text.
  if (cache_key(source) != key) return cached_object(kernel, for_amd);
  fs::rename(scratch / "kernel.so", object);
  return object;
}

Entry open_entry(const Kernel& kernel, bool for_amd) {
  void* library = dlopen(cached_object(kernel, for_amd).c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* entry = library ? dlsym(library, "chanwise_entry") : nullptr;
  if (!entry) throw std::runtime_error(dlerror());
  return *static_cast<const Entry*>(entry);
}

}  // namespace

const Entry& load(const Kernel& kernel, bool for_amd) {
  static OnceMap<std::pair<std::string, bool>, Entry> entries;
  return entries.get({identity(kernel), for_amd}, [&] { return open_entry(kernel, for_amd); });
}

}  // namespace chanwise::emulator
