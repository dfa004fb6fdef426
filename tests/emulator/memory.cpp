#include "emulator/memory.h"

#include <algorithm>
#include <cstring>
#include <sstream>
#include <string>

namespace chanwise::emulator {
namespace {

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Fault(message.str());
}

std::intptr_t offset_in(const Buffer& buffer, const void* address) {
  return reinterpret_cast<std::intptr_t>(address) - reinterpret_cast<std::intptr_t>(buffer.begin);
}

/// The address relative to the nearest buffer, which is likely the one that the kernel meant.
std::string locate(const void* address, std::span<const Buffer> buffers) {
  const auto nearest = std::ranges::min_element(buffers, {}, [&](const Buffer& buffer) {
    const std::intptr_t offset = offset_in(buffer, address);
    return std::max(-offset, offset + 1 - static_cast<std::intptr_t>(buffer.bytes));
  });
  std::ostringstream text;
  text << address;
  if (nearest != buffers.end()) {
    text << ", offset " << offset_in(*nearest, address) << " of buffer " << nearest - buffers.begin() << " ("
         << nearest->bytes << " bytes)";
  }
  return text.str();
}

std::string name_of(Actor actor) {
  if (actor.is_barrier()) return "an asynchronous copy";
  if (actor.lane == Actor::all_lanes) return "warp " + std::to_string(actor.warp);
  return "thread " + std::to_string(actor.warp * warp_size + actor.lane);
}

}  // namespace

void GlobalMemory::read(void* value, const void* address, int bytes, int alignment) const {
  check(address, bytes, alignment, false);
  std::memcpy(value, address, bytes);
}

void GlobalMemory::write(void* address, const void* value, int bytes, int alignment) const {
  check(address, bytes, alignment, true);
  std::memcpy(address, value, bytes);
}

void GlobalMemory::check(const void* address, int bytes, int alignment, bool writing) const {
  const char* fault = "out-of-bounds";
  for (const Buffer& buffer : buffers_) {
    const std::intptr_t offset = offset_in(buffer, address);
    if (offset < 0 || static_cast<std::size_t>(offset) + bytes > buffer.bytes) continue;
    if (writing && !buffer.writable) {
      fault = "forbidden";  // unless a writable buffer overlaps this one
    } else if (reinterpret_cast<std::uintptr_t>(address) & (alignment - 1)) {
      fault = "misaligned";
    } else {
      return;
    }
  }
  fail(fault, " global ", writing ? "write" : "read", " of ", bytes, " bytes at ", locate(address, buffers_));
}

void Clock::join(const Clock& other) {
  for (std::size_t at = 0; at < times_.size(); ++at) times_[at] = std::max(times_[at], other.times_[at]);
}

SharedMemory::SharedMemory(int bytes) : bytes_(bytes), cells_(bytes / cell_bytes_) {}

void SharedMemory::start_block() {
  std::ranges::fill(bytes_, std::byte{0xff});  // a NaN in every floating type
  known_.clear();
  sync_block();
  block_started_ = now_;
}

void SharedMemory::sync_block() {
  block_synced_ = ++now_;
  for (const Clock& known : known_) known_[0].join(known);
  for (Clock& known : known_) known = known_[0];
}

void SharedMemory::release(Actor actor, Clock& clock) {
  clock[actor] = ++now_;
  if (actor.is_barrier()) return;
  if (!known_.empty()) clock.join(known_[actor.warp]);
  Time earliest = now_;
  for (Actor lane{actor.warp, 0}; lane.lane < warp_size; ++lane.lane) {
    clock[lane] = std::max(clock[lane], warp_synced_[actor.warp]);
    earliest = std::min(earliest, clock[lane]);
  }
  clock[{actor.warp, Actor::all_lanes}] = earliest;
}

void SharedMemory::acquire(int warp, const Clock& clock) {
  known_.resize(most_warps);
  known_[warp].join(clock);
}

void SharedMemory::read(Actor actor, void* value, Range range, int alignment) {
  check_range("read", range, alignment);
  for (Cell& cell : cells(range)) {
    if (!ordered(cell.write, actor)) report_race("read", cell, cell.write);
    if (cell.last_read.actor != actor) {
      const auto foreign = [&](Access read) { return read.time >= block_synced_ && read.actor.warp != actor.warp; };
      if (foreign(cell.last_read) || !foreign(cell.other_read)) cell.other_read = cell.last_read;
    }
    cell.last_read = {now_, actor};
  }
  std::memcpy(value, &bytes_[range.offset], range.bytes);
}

void SharedMemory::write(Actor actor, Range range, const void* value, int alignment) {
  check_range("write", range, alignment);
  for (Cell& cell : cells(range)) {
    for (const Access* earlier : {&cell.write, &cell.last_read, &cell.other_read}) {
      if (!ordered(*earlier, actor)) report_race("write", cell, *earlier);
    }
    cell.write = {now_, actor};
  }
  std::memcpy(&bytes_[range.offset], value, range.bytes);
}

void SharedMemory::start_copy(Actor actor, Range range, const void* value) {
  write(actor, range, value, range.bytes);
  for (Cell& cell : cells(range)) cell.write.time = in_flight;
}

void SharedMemory::finish_copy(Range range) {
  for (Cell& cell : cells(range)) cell.write.time = now_;
}

void SharedMemory::finish_copy_at(Actor barrier, Range range) {
  for (Cell& cell : cells(range)) cell.write = {now_, barrier};
}

void SharedMemory::start_store(Actor actor, void* value, Range range) {
  read(actor, value, range, 1);
  for (Cell& cell : cells(range)) {
    const auto [time, writer] = cell.write;
    if (time >= block_started_ && !writer.is_barrier() && time >= published_[writer]) {
      fail("missing publish_shared: the copy engine reads what ", name_of(writer), " wrote at offset ", range.offset);
    }
    cell.last_read.time = in_flight;
  }
}

void SharedMemory::finish_store(Actor actor, Range range) {
  for (Cell& cell : cells(range)) {
    for (Access* read : {&cell.last_read, &cell.other_read}) {
      if (read->time == in_flight) *read = {now_, actor};
    }
  }
}

int SharedMemory::add(Actor actor, int offset, int value) {
  int before = 0;
  read(actor, &before, {offset, sizeof before}, sizeof before);
  value += before;
  std::memcpy(&bytes_[offset], &value, sizeof value);
  return before;
}

void SharedMemory::check_range(const char* verb, Range range, int alignment) const {
  const bool inside = range.offset >= 0 && range.offset <= std::ssize(bytes_) - range.bytes;
  if (inside && (range.offset & (alignment - 1)) == 0) return;
  fail(inside ? "misaligned" : "out-of-bounds", " shared ", verb, " of ", range.bytes, " bytes at offset ",
       range.offset, " of ", bytes_.size());
}

std::span<SharedMemory::Cell> SharedMemory::cells(Range range) {
  if (range.bytes < cell_bytes_) {
    cells_.resize(2 * cells_.size());
    for (std::size_t cell = cells_.size(); cell-- > 0;) cells_[cell] = cells_[cell / 2];
    cell_bytes_ = 1;
  }
  return std::span(cells_).subspan(range.offset / cell_bytes_, range.bytes / cell_bytes_);
}

inline bool SharedMemory::ordered(Access earlier, Actor actor) const {
  if (earlier.time < (earlier.actor.is_barrier() ? block_started_ : block_synced_)) return true;
  if (earlier.actor == actor) return earlier.time != in_flight;
  if (earlier.actor.warp == actor.warp && earlier.time < warp_synced_[actor.warp]) return true;
  return !known_.empty() && earlier.time < known_[actor.warp][earlier.actor];
}

void SharedMemory::report_race(const char* verb, const Cell& cell, const Access& earlier) const {
  const auto offset = (&cell - cells_.data()) * cell_bytes_;
  if (earlier.time == in_flight) {
    fail("missing wait: shared ", verb, " at offset ", offset, ", where a copy by ", name_of(earlier.actor),
         " is in flight");
  }
  fail("missing barrier: shared ", verb, " at offset ", offset, " races with a ",
       &earlier == &cell.write ? "write" : "read", " by ", name_of(earlier.actor));
}

}  // namespace chanwise::emulator
