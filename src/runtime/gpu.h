// What a planner knows about a card.
#pragma once

#include <string>

namespace chanwise {

struct Gpu {
  std::string name;
  int architecture = 0;  // 90 for sm_90
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;  // the most that a kernel can opt in to
  int shared_bytes_per_multiprocessor = 0;
  double cycles_per_us = 0;  // the multiprocessors' peak clock
  double bytes_per_us = 0;   // device memory's peak rate
};

}  // namespace chanwise
