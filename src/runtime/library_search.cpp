#include "runtime/library_search.h"

#include <mutex>
#include <utility>

namespace chanwise {
namespace {

namespace fs = std::filesystem;

struct AddedFolders {
  std::mutex mutex;
  std::vector<fs::path> folders;
};

AddedFolders& added() {
  static auto& instance = *new AddedFolders;
  return instance;
}

}  // namespace

void add_library_folder(std::string folder) {
  const std::scoped_lock lock(added().mutex);
  added().folders.emplace_back(std::move(folder));
}

std::vector<Place> library_places(std::initializer_list<std::optional<std::string>> toolkits) {
  std::vector<Place> places{{.open = SharedLibrary::loaded}};
  {
    const std::scoped_lock lock(added().mutex);
    for (const fs::path& folder : added().folders) places.push_back({.folder = folder});
  }
  places.emplace_back();  // the loader's path
  for (const auto& toolkit : toolkits) {
    if (!toolkit) continue;
    places.push_back({.folder = fs::path(*toolkit) / "lib64"});
    places.push_back({.folder = fs::path(*toolkit) / "lib"});
  }
  return places;
}

}  // namespace chanwise
