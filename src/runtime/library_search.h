// Where to look for a GPU maker's libraries. A machine often has several copies, from wheels and from toolkits.
#pragma once

#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "runtime/shared_library.h"

namespace chanwise {

/// Adds a place ahead of the loader's path. It need not exist, and is not touched until a library is needed.
void add_library_folder(std::string folder);

struct Place {
  std::filesystem::path folder;  // empty for a search by bare name
  SharedLibrary (*open)(const std::string&) = SharedLibrary::load;
};

/// What the process has loaded, the added folders, the loader's path, and then these toolkits.
std::vector<Place> library_places(std::initializer_list<std::optional<std::string>> toolkits);

}  // namespace chanwise
