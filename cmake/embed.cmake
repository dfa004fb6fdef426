# Writes OUTPUT, a C++ file that defines embedded_sources() from FILES, a comma-separated list of paths below ROOT.
string(REPLACE "," ";" FILES "${FILES}")
set(entries "")
foreach(path IN LISTS FILES)
  file(READ "${ROOT}/${path}" text)
  string(APPEND entries "    {\"${path}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"runtime/sources.h\"

std::span<const chanwise::SourceFile> chanwise::embedded_sources() {
  static constexpr SourceFile files[] = {
${entries}  };
  return files;
}
")
