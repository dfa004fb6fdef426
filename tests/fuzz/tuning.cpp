// For libFuzzer: whatever a text gives as a tuning file is written without loss.
#include <cstdint>
#include <cstdlib>

#include "plan/tuning_text.h"

using namespace chanwise;

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  constexpr std::string_view card = "H100 sm_90 x132";
  const std::string text = tuning_text(parse_tuning({reinterpret_cast<const char*>(data), size}, card).winners, card);
  const TuningText again = parse_tuning(text, card);
  if (!again.fault.empty() || tuning_text(again.winners, card) != text) std::abort();
  return 0;
}
