// A barrier of device/pipeline.cuh: its phases, and what a warp knows once it has waited for one.
#pragma once

#include <string>

#include "emulator/memory.h"

namespace chanwise::emulator {

class Barrier {
 public:
  /// What its place in shared memory holds.
  static constexpr std::uint64_t mark = 0x7ff1'7ff2'7ff3'7ff4;

  Barrier(int number, int arrivals) : actor_(Clock::actor_of_barrier(number)), arrivals_(arrivals) {}

  /// Stands for the copies that end at this barrier.
  [[nodiscard]] Actor actor() const { return actor_; }
  [[nodiscard]] int phase() const { return phase_; }
  /// As a card sees it: by the parity alone.
  [[nodiscard]] bool has_ended(int phase) const { return (phase ^ phase_) % 2 != 0; }
  [[nodiscard]] const Clock& ended() const { return ended_; }

  void expect_arrivals(int arrivals) { arrivals_ = arrivals; }
  void expect_bytes(int bytes) { bytes_ += bytes; }

  void arrive(SharedMemory& shared, Actor actor, int count) {
    arrived_ += count;
    if (count < 1 || arrived_ > arrivals_) throw Fault("a barrier gets a wrong number of arrivals: " + state());
    shared.release(actor, gathered_);
    end_phase_if_due();
  }

  void receive(SharedMemory& shared, int bytes) {
    bytes_ -= bytes;
    shared.release(actor_, gathered_);
    end_phase_if_due();
  }

  [[nodiscard]] std::string state() const {
    return "in phase " + std::to_string(phase_) + " it has " + std::to_string(arrived_) + " of " +
           std::to_string(arrivals_) + " arrivals, and lacks " + std::to_string(bytes_) + " bytes";
  }

 private:
  void end_phase_if_due() {
    if (arrived_ < arrivals_ || bytes_ != 0) return;
    ++phase_;
    arrived_ = 0;
    ended_ = gathered_;
  }

  Actor actor_;
  int arrivals_;
  int arrived_ = 0;
  int bytes_ = 0;
  int phase_ = 0;
  Clock gathered_;
  Clock ended_;
};

}  // namespace chanwise::emulator
