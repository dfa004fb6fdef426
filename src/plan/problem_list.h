// Lists of problems, as people write them and as CHANWISE_LOG prints them.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace chanwise {

/// The line of each problem that `parse_problems` gives. A line takes far less memory than its problem.
std::vector<std::string> problem_lines(std::string_view text);

}  // namespace chanwise
