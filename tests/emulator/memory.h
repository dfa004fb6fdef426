// The two address spaces, each with its checks. A failed check throws a Fault, to which the block adds who and where.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "emulator/emulator.h"
#include "emulator/entry.h"

namespace chanwise::emulator {

inline constexpr int warp_size = 32;

class GlobalMemory {
 public:
  explicit GlobalMemory(std::span<const Buffer> buffers) : buffers_(buffers) {}

  void read(void* value, const void* address, int bytes, int alignment) const;
  void write(void* address, const void* value, int bytes, int alignment) const;

 private:
  void check(const void* address, int bytes, int alignment, bool writing) const;

  std::span<const Buffer> buffers_;
};

/// Who touches shared memory: one thread, or a whole warp that loads matrices.
struct Actor {
  static constexpr std::uint16_t all_lanes = warp_size;

  std::uint16_t warp;
  std::uint16_t lane;

  bool operator==(const Actor&) const = default;
};

/// Remembers who touched each cell and between which barriers, so a race is found whichever thread happens to run
/// first.
class SharedMemory {
 public:
  struct Range {
    int offset;
    int bytes;
  };

  explicit SharedMemory(int bytes);

  /// Poisons the memory and forgets its accesses. No copy may be in flight.
  void start_block();
  void sync_block() { block_synced_ = ++now_; }
  void sync_warp(int warp) { warp_synced_[warp] = ++now_; }

  void read(Actor actor, void* value, Range range, int alignment);
  void write(Actor actor, Range range, const void* value, int alignment);

  /// Nobody may touch the range until `finish_copy`, which counts as the write.
  void start_copy(Actor actor, Range range, const void* value);
  void finish_copy(Range range);

 private:
  /// Advances at every synchronisation.
  using Time = std::uint32_t;
  static constexpr Time in_flight = std::numeric_limits<Time>::max();

  struct Access {
    Time time;
    Actor actor;
  };

  /// Two reads stand for them all: if any read races with a later write, then one of these does.
  struct Cell {
    Access write;
    Access last_read;
    Access other_read;  // by another warp than the last one if there is such a read, else by another lane
  };

  void check_range(const char* verb, Range range, int alignment) const;
  std::span<Cell> cells(Range range);
  [[nodiscard]] bool ordered(Access earlier, Actor actor) const;
  [[noreturn]] void report_race(const char* verb, const Cell& cell, const Access& earlier) const;

  std::vector<std::byte> bytes_;
  int cell_bytes_ = 2;  // which halves the work, until the first access of one byte
  std::vector<Cell> cells_;
  Time now_ = 0;
  Time block_synced_ = 0;
  std::array<Time, max_block_threads / warp_size> warp_synced_{};
};

}  // namespace chanwise::emulator
