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
inline constexpr int most_warps = max_block_threads / warp_size;

class GlobalMemory {
 public:
  explicit GlobalMemory(std::span<const Buffer> buffers) : buffers_(buffers) {}

  void read(void* value, const void* address, int bytes, int alignment) const;
  void write(void* address, const void* value, int bytes, int alignment) const;

 private:
  void check(const void* address, int bytes, int alignment, bool writing) const;

  std::span<const Buffer> buffers_;
};

/// Who touches shared memory: one thread, a whole warp that loads matrices, or the copies that end at one barrier.
struct Actor {
  static constexpr std::uint16_t all_lanes = warp_size;

  std::uint16_t warp;
  std::uint16_t lane;

  [[nodiscard]] bool is_barrier() const { return warp >= most_warps; }
  bool operator==(const Actor&) const = default;
};

/// Advances at every synchronisation.
using Time = std::uint32_t;

/// A vector clock: for each actor, the time before which its accesses are known to be over.
class Clock {
 public:
  static constexpr int most_barriers = 256;

  static Actor actor_of_barrier(int number) {
    return {static_cast<std::uint16_t>(most_warps + number / warp_size),
            static_cast<std::uint16_t>(number % warp_size)};
  }

  Time& operator[](Actor actor) { return times_[actor.warp * (warp_size + 1) + actor.lane]; }
  Time operator[](Actor actor) const { return times_[actor.warp * (warp_size + 1) + actor.lane]; }
  void join(const Clock& other);

 private:
  std::array<Time, (most_warps + most_barriers / warp_size) * (warp_size + 1)> times_{};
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
  void sync_block();
  void sync_warp(int warp) { warp_synced_[warp] = ++now_; }
  /// Adds to a barrier's clock what the actor has done, and what it knows of others.
  void release(Actor actor, Clock& clock);
  void acquire(int warp, const Clock& clock);

  void read(Actor actor, void* value, Range range, int alignment);
  void write(Actor actor, Range range, const void* value, int alignment);

  /// Nobody may touch the range until `finish_copy`, which counts as the write.
  void start_copy(Actor actor, Range range, const void* value);
  void finish_copy(Range range);
  /// The write then counts as the barrier's, and so even the thread that started it must wait there.
  void finish_copy_at(Actor barrier, Range range);

  /// The copy engine reads what has been published. Nobody may write the range until `finish_store`.
  void publish(Actor actor) { published_[actor] = ++now_; }
  void start_store(Actor actor, void* value, Range range);
  void finish_store(Actor actor, Range range);

  /// Atomic additions do not race with each other, or with reads.
  int add(Actor actor, int offset, int value);

 private:
  static constexpr Time in_flight = std::numeric_limits<Time>::max();

  struct Access {
    Time time;
    Actor actor;
  };

  /// Two reads stand for them all: if any read races with a later write, then one of these does. (Barriers for some of
  /// the warps break that rule, and a race with the third last warp to read can then be missed.)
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
  Time block_started_ = 0;
  Time block_synced_ = 0;
  std::array<Time, most_warps> warp_synced_{};
  std::vector<Clock> known_;  // to each warp, from the first use of a barrier on
  Clock published_;
};

}  // namespace chanwise::emulator
