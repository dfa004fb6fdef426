// Measuring which schedule is fastest on a card, and keeping the answer. docs/deploy/tuning.md has the formats.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "chanwise/plan.h"

namespace chanwise {

struct Tuned {
  std::string algorithm;
  std::string schedule;   ///< Tells the algorithm's schedules apart. Its wording may change between releases.
  double time_us = 0;     ///< Of that schedule.
  double untuned_us = 0;  ///< Of the one with the lowest estimate.
};

/// Times the most promising schedules on a GPU and adds the winner to its tuning file. Plans made afterwards use it, in
/// this process and in later ones. It allocates device memory and waits for its own work. If the file cannot be
/// updated, it throws std::runtime_error.
Tuned tune(const Problem& problem, Device device);

/// Where the winners for this GPU are kept.
std::filesystem::path tuning_file(Device device);

/// The problems that this process has made plans for on the device, as far as the plan cache still holds them.
std::vector<Problem> used_problems(Device device);

/// The distinct problems in a text of problem lines, or in what CHANWISE_LOG printed. Outside a log, a line without
/// pass= stands for all passes. An error names its line.
std::vector<Problem> parse_problems(std::string_view text);

}  // namespace chanwise
