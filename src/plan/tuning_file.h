// The winners that tuning found for one card, on disk.
//
// An entry only names one of the schedules that a planner offers, so no file can cause a wrong result.
#pragma once

#include <filesystem>
#include <mutex>
#include <optional>
#include <string>

#include "chanwise/plan.h"
#include "plan/tuning_text.h"
#include "runtime/gpu.h"

namespace chanwise {

class TuningFile {
 public:
  /// Reads the card's file in tuning/ below `folder`, if there is one, and warns once of what it cannot use.
  /// An empty `folder` holds nothing and takes nothing.
  TuningFile(const std::filesystem::path& folder, const Gpu& gpu);

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  [[nodiscard]] std::optional<Winner> find(const Problem& problem) const;

  /// Merges the entry with what the file holds by now. Throws std::runtime_error if the file cannot be read or written,
  /// or belongs to another card or a newer release.
  void store(const Problem& problem, const Winner& winner);

 private:
  std::filesystem::path path_;
  std::string card_;
  mutable std::mutex mutex_;
  Winners winners_;
};

/// The file in `cache_folder()` for this GPU, as that was at the first call. Equal cards share it.
TuningFile& user_tuning_file(const Gpu& gpu);

}  // namespace chanwise
