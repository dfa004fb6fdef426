// The kernel sources that are embedded in the library, and the translation unit that a Kernel stands for.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/launch.h"

namespace chanwise {

/// Both views are followed by a null character.
struct SourceFile {
  std::string_view path;  // below src/, as #include lines spell it
  std::string_view text;
};

/// Defined in a file that cmake/embed.cmake generates.
std::span<const SourceFile> embedded_sources();

/// The kernel's constants, then an #include of its file.
std::string translation_unit(const Kernel& kernel);

/// Tells kernels apart.
std::string identity(const Kernel& kernel);

/// The embedded files that `text` includes, directly or not, each once.
std::vector<SourceFile> included_sources(std::string_view text);

/// `source` and those files, each ended by a null character: all the text that a compile reads.
std::string with_included_texts(std::string_view source);

}  // namespace chanwise
