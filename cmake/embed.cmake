# Writes OUTPUT, a C++ file that defines embedded_sources() from FILES, a comma-separated list of paths below ROOT.
string(REPLACE "," ";" FILES "${FILES}")
set(entries "")
foreach(path IN LISTS FILES)
  file(READ "${ROOT}/${path}" text)
  string(APPEND entries "    {\"${path}\", R\"embedded(${text})embedded\"sv},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"runtime/sources.h\"

std::span<const chanwise::SourceFile> chanwise::embedded_sources() {
  using namespace std::literals;  // Counting the characters would exceed Clang's limit on constant evaluation.
  static constexpr SourceFile files[] = {
${entries}  };
  return files;
}
")
