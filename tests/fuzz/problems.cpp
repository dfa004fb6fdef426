// For libFuzzer: any text is refused as the caller's mistake, or gives problems that have a line and can be planned.
#include <cstdint>
#include <cstdlib>
#include <string_view>

#include "chanwise/tune.h"
#include "plan/choice.h"
#include "runtime/cards.h"

using namespace chanwise;

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::vector<Problem> problems;
  try {
    problems = parse_problems({reinterpret_cast<const char*>(data), size});
  } catch (const InvalidArgument&) {
    return 0;
  }
  for (const Problem& problem : problems) {
    const std::string line = to_string(problem);
    if (to_string(parse_problem(line)) != line) std::abort();
  }
  if (problems.empty()) return 0;
  // Planning takes far longer than parsing, so the text's length picks one problem and one card.
  const Problem& problem = problems[size % problems.size()];
  choose(problem, nullptr, {});
  choose(problem, &known_cards()[size % known_cards().size()], {.batch_invariant = size % 7 == 0, .allow_split = true});
  return 0;
}
