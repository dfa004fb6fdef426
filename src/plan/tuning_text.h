// The text of a tuning file. docs/deploy/tuning.md gives the format.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace chanwise {

struct Winner {
  std::string algorithm;
  std::string label;
  double time_us = 0;
};

using Winners = std::map<std::string, Winner>;  // by problem line

struct TuningText {
  Winners winners;
  std::string fault;     // why some or all of the text is left out
  bool foreign = false;  // whether it may be of use to someone else
};

/// What of any text is of use to this card.
TuningText parse_tuning(std::string_view text, std::string_view card);

std::string tuning_text(const Winners& winners, std::string_view card);

}  // namespace chanwise
