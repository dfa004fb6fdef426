// Writes sample translation units of every kernel into a folder, for clang-tidy. A kernel's source compiles only after
// the constants that its planner chooses, so this asks the planners.
#include <algorithm>
#include <exception>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <set>
#include <stdexcept>
#include <string>

#include "emulator/card.h"
#include "emulator/samples.h"
#include "plan/choice.h"
#include "runtime/cards.h"
#include "runtime/hip/matrix_probe.h"
#include "runtime/matrix_cores.h"
#include "runtime/sources.h"

namespace chanwise {
namespace {

/// The translation units that the problems lead to, by the file that they include.
std::map<std::string_view, std::set<std::string>> samples() {
  std::map<std::string_view, std::set<std::string>> units;
  for (const char* line : testing::sample_problems) {
    for (const Offer& offer : offers_for(parse_problem(line), &testing::h100, {})) {
      const auto* schedules = std::get_if<std::vector<Schedule>>(&offer.verdict);
      if (schedules == nullptr) continue;
      for (const Launch& launch : schedules->front().launches) {
        units[launch.kernel.file].insert(translation_unit(launch.kernel));
      }
    }
  }
  for (const Launch& launch : testing::sample_steps())
    units[launch.kernel.file].insert(translation_unit(launch.kernel));
  const Kernel probe = hip::matrix_probe(*std::ranges::find(known_cards(), "mi300x", &Gpu::name)).kernel;
  units[probe.file].insert("#define __HIP__\n" + twin_lanes_macro(probe) + translation_unit(probe));
  return units;
}

void write_samples(const std::filesystem::path& folder) {
  std::filesystem::create_directories(folder);
  auto units = samples();
  int count = 0;
  for (const SourceFile& file : embedded_sources()) {
    if (!file.path.ends_with(".cu")) continue;
    if (!units.contains(file.path)) {
      throw std::logic_error("no problem in tests/emulator/samples.h reaches " + std::string(file.path) + "; add one");
    }
    for (const std::string& unit : units[file.path]) std::ofstream(folder / (std::to_string(count++) + ".cpp")) << unit;
  }
}

}  // namespace
}  // namespace chanwise

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: chanwise_write_kernels FOLDER");
  chanwise::write_samples(argv[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
