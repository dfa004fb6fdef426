#include "runtime/shared_library.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <span>

#include "chanwise/error.h"

namespace chanwise {
namespace {

const link_map& map_of(void* handle) {
  link_map* map = nullptr;
  dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&map));
  return *map;
}

}  // namespace

SharedLibrary SharedLibrary::load(const std::string& name) {
  return SharedLibrary(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL));
}

SharedLibrary SharedLibrary::loaded(const std::string& name) {
  return SharedLibrary(dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD));
}

std::filesystem::path SharedLibrary::path() const { return map_of(handle_.get()).l_name; }

bool SharedLibrary::has(const char* name) const { return dlsym(handle_.get(), name) != nullptr; }

// NOLINTBEGIN(performance-no-int-to-ptr): ELF keeps addresses as numbers
void SharedLibrary::redirect(std::string_view name, void* replacement) const {
  Dl_info owner{};
  dladdr(replacement, &owner);
  dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);

  const link_map& map = map_of(handle_.get());
  std::array<Elf64_Xword, DT_NUM> tables{};
  for (const Elf64_Dyn* entry = map.l_ld; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag < DT_NUM) tables[entry->d_tag] = entry->d_un.d_val;
  }
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(tables[DT_SYMTAB]);
  const auto* names = reinterpret_cast<const char*>(tables[DT_STRTAB]);
  const auto* imports = reinterpret_cast<const Elf64_Rela*>(tables[DT_JMPREL]);
  for (const Elf64_Rela& import : std::span(imports, tables[DT_PLTRELSZ] / sizeof *imports)) {
    if (names + symbols[ELF64_R_SYM(import.r_info)].st_name != name) continue;
    const Elf64_Addr slot = map.l_addr + import.r_offset;
    const Elf64_Addr page = slot - slot % getpagesize();
    if (mprotect(reinterpret_cast<void*>(page), getpagesize(), PROT_READ | PROT_WRITE) == 0)
      *reinterpret_cast<void**>(slot) = replacement;
  }
}
// NOLINTEND(performance-no-int-to-ptr)

void* SharedLibrary::address_of(const char* name) const {
  void* address = dlsym(handle_.get(), name);
  if (address == nullptr) throw DeviceError(path().string() + " has no " + name + ". Update or reinstall it.");
  return address;
}

void SharedLibrary::Close::operator()(void* handle) const { dlclose(handle); }

}  // namespace chanwise
