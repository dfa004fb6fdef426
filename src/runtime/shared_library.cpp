#include "runtime/shared_library.h"

#include <dlfcn.h>
#include <link.h>

#include "chanwise/error.h"

namespace chanwise {

SharedLibrary SharedLibrary::load(const std::string& name) {
  return SharedLibrary(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL));
}

SharedLibrary SharedLibrary::loaded(const std::string& name) {
  return SharedLibrary(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD));
}

std::filesystem::path SharedLibrary::path() const {
  link_map* map = nullptr;
  dlinfo(handle_.get(), RTLD_DI_LINKMAP, static_cast<void*>(&map));
  return map->l_name;
}

bool SharedLibrary::has(const char* name) const { return dlsym(handle_.get(), name) != nullptr; }

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_.get(), name);
  if (address == nullptr) throw DeviceError(path().string() + " has no " + name + ". Update or reinstall it.");
  return address;
}

void SharedLibrary::Close::operator()(void* handle) const { dlclose(handle); }

}  // namespace chanwise
