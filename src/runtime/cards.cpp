#include "runtime/cards.h"

#include <algorithm>
#include <array>

#include "chanwise/error.h"
#include "runtime/environment.h"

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
          .bytes_per_us = 1e3 * gb_per_s,
          .threads_per_multiprocessor = architecture == 75  ? 1024
                                        : shared_kib == 100 ? 1536
                                                            : 2048};
}

Gpu amd_card(const char* name, const char* architecture, int multiprocessors, int megahertz, int gb_per_s) {
  Gpu gpu = card(name, 0, multiprocessors, 64, megahertz, gb_per_s);
  gpu.amd_architecture = architecture;
  return gpu;
}

}  // namespace

// Nominal figures, of the SXM model with the most memory where there are several.
std::span<const Gpu> known_cards() {
  static const std::array cards{
      card("v100", 70, 80, 96, 1530, 900),
      card("t4", 75, 40, 64, 1590, 320),
      card("a100", 80, 108, 164, 1410, 2039),
      card("a10", 86, 72, 100, 1695, 600),
      card("rtx3090", 86, 82, 100, 1695, 936),
      card("l4", 89, 58, 100, 2040, 300),
      card("l40s", 89, 142, 100, 2520, 864),
      card("rtx4090", 89, 128, 100, 2520, 1008),
      card("h100", 90, 132, 228, 1980, 3350),
      card("h200", 90, 132, 228, 1980, 4800),
      card("b200", 100, 148, 228, 1965, 7700),
      card("rtx5090", 120, 170, 100, 2407, 1792),
      // HIP sees each half of an MI250 as a card, and each pair of a Radeon's compute units as a multiprocessor.
      amd_card("mi250", "gfx90a", 104, 1700, 1638),
      amd_card("mi300x", "gfx942", 304, 2100, 5300),
      amd_card("rx7900", "gfx1100", 48, 2500, 960),
  };
  return cards;
}

const Gpu* imitated_card() {
  const auto name = environment("CHANWISE_IMITATE");
  if (!name) return nullptr;
  const auto card = std::ranges::find(known_cards(), *name, &Gpu::name);
  if (card == known_cards().end() || card->is_amd())
    throw DeviceError("CHANWISE_IMITATE must name an NVIDIA card such as t4 or a100, but is '" + *name + "'");
  return &*card;
}

}  // namespace chanwise
