// Which rows of a table the emulator runs on AMD's matrix cores, where it has twice the lanes to go through.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/environment.h"

namespace chanwise::testing {

/// Of those for `algorithm` and its split form, one in `step`, or all if CHANWISE_TEST_WHOLE_TABLES is set.
template <class Table>
auto matrix_core_rows(const Table& table, std::string_view algorithm, int step) {
  if (is_switched_on("CHANWISE_TEST_WHOLE_TABLES")) step = 1;
  std::vector<typename Table::value_type> rows;
  for (int count = 0; const auto& row : table) {
    std::string_view name = row.algorithm;
    if (name.ends_with("_split")) name = name.substr(0, name.rfind('_'));
    if (name == algorithm && ++count % step == 0) rows.push_back(row);
  }
  return rows;
}

}  // namespace chanwise::testing
