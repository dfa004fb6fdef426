#include "runtime/cards.h"

#include <array>

namespace chanwise {
namespace {

Gpu card(const char* name, int architecture, int multiprocessors, int shared_kib, int megahertz, int gb_per_s) {
  const int reserved_kib = architecture >= 80 ? 1 : 0;  // of each block's shared memory, by the driver
  return {.name = name,
          .architecture = architecture,
          .multiprocessors = multiprocessors,
          .shared_bytes_per_block = (shared_kib - reserved_kib) << 10,
          .shared_bytes_per_multiprocessor = shared_kib << 10,
          .cycles_per_us = 1.0 * megahertz,
          .bytes_per_us = 1e3 * gb_per_s};
}

}  // namespace

// Nominal figures, of the SXM model with the most memory where there are several.
std::span<const Gpu> known_cards() {
  static const std::array cards{
      card("v100", 70, 80, 96, 1530, 900),     card("t4", 75, 40, 64, 1590, 320),
      card("a100", 80, 108, 164, 1410, 2039),  card("a10", 86, 72, 100, 1695, 600),
      card("rtx3090", 86, 82, 100, 1695, 936), card("l4", 89, 58, 100, 2040, 300),
      card("l40s", 89, 142, 100, 2520, 864),   card("rtx4090", 89, 128, 100, 2520, 1008),
      card("h100", 90, 132, 228, 1980, 3350),  card("h200", 90, 132, 228, 1980, 4800),
      card("b200", 100, 148, 228, 1965, 7700), card("rtx5090", 120, 170, 100, 2407, 1792),
  };
  return cards;
}

}  // namespace chanwise
