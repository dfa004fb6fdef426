#include "emulator/pipeline.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "emulator/block.h"

namespace chanwise::emulator {
namespace {

struct Vote {
  bool value;
  u32 result;

  static void execute(Lanes<Vote> lanes) {
    u32 bits = 0;
    for (int lane = 0; lane < warp_size; ++lane) bits |= u32{lanes[lane].value} << lane;
    for (int lane = 0; lane < warp_size; ++lane) lanes[lane].result = bits;
  }
};

struct Transposition {
  u32 matrix;
  u32 result;

  static void execute(Lanes<Transposition> lanes) {
    const auto element = [&](int row, int column) {
      return lanes[4 * row + column / 2].matrix >> column % 2 * 16 & 0xffff;
    };
    for (int lane = 0; lane < warp_size; ++lane) {
      lanes[lane].result = element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16;
    }
  }
};

/// Reading its bytes shows whether the thread can know of the barrier, and whether anything has overwritten it.
Barrier& barrier_at(Block& block, int offset) {
  u64 mark = 0;
  block.shared().read(block.thread().actor(), &mark, {offset, sizeof mark}, sizeof mark);
  if (mark != Barrier::mark) throw Fault("no barrier at offset " + std::to_string(offset));
  return block.barriers().at(offset);
}

void require_aligned(bool aligned, const char* what) {
  if (!aligned) throw Fault(std::string("the copy engine is given a misaligned ") + what);
}

/// Calls `use(offset, address, bytes)` for each 16 bytes of a box, of which the first `bytes` lie in the tensor.
template <class Use>
void for_each_piece(Block& block, const TensorMap& map, const int* at, int offset, const Use& use) {
  const int line_bytes = static_cast<int>(map.box[0]) * map.element_bytes;
  require_aligned(offset % 128 == 0, "place in shared memory");
  require_aligned(at[0] * map.element_bytes % TensorMap::grain == 0, "first column");
  std::byte* const tensor = block.tensor_of(map);
  for (u32 line = 0; line < map.box[1] * map.box[2] * map.box[3] * map.box[4]; ++line) {
    i64 start = 0;
    bool inside = true;
    for (u32 axis = 1, rest = line; axis < TensorMap::axes; rest /= map.box[axis++]) {
      const i64 index = i64{at[axis]} + rest % map.box[axis];
      inside = inside && index >= 0 && index < map.size[axis];
      start += index * map.stride_bytes[axis];
    }
    for (int piece = 0; piece < line_bytes; piece += TensorMap::grain, offset += TensorMap::grain) {
      const i64 first = i64{at[0]} * map.element_bytes + piece;
      const i64 left = inside && first >= 0 ? i64{map.size[0]} * map.element_bytes - first : 0;
      const auto bytes = static_cast<int>(std::clamp<i64>(left, 0, TensorMap::grain));
      use(swizzled(offset, map.swizzle), bytes > 0 ? tensor + start + first : nullptr, bytes);
    }
  }
}

using Piece = std::array<std::byte, TensorMap::grain>;

void load_piece(Block& block, Barrier& barrier, int offset, const void* source, int bytes) {
  Piece piece{};
  if (bytes > 0) block.global().read(piece.data(), source, bytes, TensorMap::grain);
  block.shared().start_copy(block.thread().actor(), {offset, sizeof piece}, piece.data());
  block.shared().finish_copy_at(barrier.actor(), {offset, sizeof piece});
}

}  // namespace

void sync_warps(int name, int warps, Site site) {
  Block& block = Block::at(site);
  if (name < 1 || name > 15) throw Fault("no barrier is named " + std::to_string(name));
  block.sync_warp();
  Barrier& barrier = block.barriers().try_emplace(-name, 0, warps).first->second;
  // No other warp runs before this one's last lane has come here, so that all lanes read the same phase.
  const int phase = barrier.phase();
  if (block.is_last_lane()) {
    barrier.expect_arrivals(warps);
    barrier.arrive(block.shared(), block.thread().actor(), 1);
  }
  block.wait("sync_warps", barrier, phase);
}

u32 lanes_where(bool value, Site site) {
  Vote registers{.value = value};
  Block::at(site).together("a vote", registers, Vote::execute);
  return registers.result;
}

int add_shared(int offset, int value, Site site) {
  Block& block = Block::at(site);
  const int before =
      block.acts_at("add_shared", offset) ? block.shared().add(block.thread().actor(), offset, value) : 0;
  return block.has_twins() ? before + static_cast<int>(block.meet_twin("add_shared's result", before)) : before;
}

u32 transposed_matrix(u32 matrix, Site site) {
  Transposition registers{.matrix = matrix};
  Block::at(site).together("transposed_matrix", registers, Transposition::execute);
  return registers.result;
}

void store_matrices(int offset, const u32* matrices, bool transpose, Site site) {
  Block& block = Block::at(site);
  const int lane = block.thread().lane();
  if (offset % 16 != 0) throw Fault("a misaligned row of a matrix at offset " + std::to_string(offset));
  for (int matrix = 0; matrix < 4; ++matrix) {
    const u32 word = transpose ? transposed_matrix(matrices[matrix], site) : matrices[matrix];
    const auto row = static_cast<int>(shuffle(offset, 8 * matrix + lane / 4, site));
    block.shared().write(block.thread().actor(), {row + lane % 4 * 4, sizeof word}, &word, sizeof word);
  }
}

void publish_shared() { Block::current().shared().publish(Block::current().thread().actor()); }

void init_barrier(int barrier, int arrivals, Site site) {
  Block& block = Block::at(site);
  if (!block.acts_at("init_barrier", barrier)) return;
  const auto number = static_cast<int>(block.barriers().size());
  if (number >= Clock::most_barriers) throw Fault("more barriers than the emulator has clocks for");
  block.shared().write(block.thread().actor(), {barrier, sizeof(u64)}, &Barrier::mark, sizeof(u64));
  if (!block.barriers().try_emplace(barrier, number, arrivals).second) throw Fault("a barrier is initialised twice");
}

void arrive(int barrier, int count, Site site) {
  Block& block = Block::at(site);
  if (block.acts_at("arrive", barrier))
    barrier_at(block, barrier).arrive(block.shared(), block.thread().actor(), count);
}

void arrive_after_copies(int barrier, Site site) {
  Block& block = Block::at(site);
  if (!block.acts_at("arrive_after_copies", barrier)) return;
  Barrier& target = barrier_at(block, barrier);
  for (const Thread::Copy& copy : block.thread().copies)
    block.shared().finish_copy_at(target.actor(), copy.destination);
  block.thread().copies.clear();
  target.arrive(block.shared(), target.actor(), 1);
}

void wait_barrier(int barrier, int phase, Site site) {
  Block& block = Block::at(site);
  block.wait("wait_barrier", barrier_at(block, barrier), phase);
}

void arrive_expecting(int barrier, int bytes, Site site) {
  Block& block = Block::at(site);
  Barrier& target = barrier_at(block, barrier);
  target.expect_bytes(bytes);
  target.arrive(block.shared(), block.thread().actor(), 1);
}

void load_box(int offset, const TensorMap& map, const int (&at)[TensorMap::axes], int barrier, Site site) {
  Block& block = Block::at(site);
  Barrier& target = barrier_at(block, barrier);
  int total = 0;
  for_each_piece(block, map, at, offset, [&](int place, const void* source, int bytes) {
    load_piece(block, target, place, source, bytes);
    total += TensorMap::grain;
  });
  target.receive(block.shared(), total);
}

void load_span(int offset, const void* source, int bytes, int barrier, Site site) {
  Block& block = Block::at(site);
  Barrier& target = barrier_at(block, barrier);
  require_aligned(bytes > 0 && bytes % TensorMap::grain == 0, "size");
  for (int at = 0; at < bytes; at += TensorMap::grain) {
    load_piece(block, target, offset + at, static_cast<const std::byte*>(source) + at, TensorMap::grain);
  }
  target.receive(block.shared(), bytes);
}

void store_box(const TensorMap& map, const int (&at)[TensorMap::axes], int offset, Site site) {
  Block& block = Block::at(site);
  Thread& thread = block.thread();
  if (std::ranges::min(at) < 0) throw Fault("a box is stored at a negative coordinate");
  std::vector<SharedMemory::Range>& sources = thread.stores.emplace_back();
  for_each_piece(block, map, at, offset, [&](int place, void* address, int bytes) {
    if (bytes == 0) return;
    Piece piece{};
    block.shared().start_store(thread.actor(), piece.data(), {place, bytes});
    block.global().write(address, piece.data(), bytes, TensorMap::grain);
    sources.push_back({place, bytes});
  });
}

void wait_stores(int pending, Site site) {
  Block& block = Block::at(site);
  Thread& thread = block.thread();
  for (; std::ssize(thread.stores) > pending; thread.stores.erase(thread.stores.begin())) {
    for (const SharedMemory::Range source : thread.stores.front()) block.shared().finish_store(thread.actor(), source);
  }
}

}  // namespace chanwise::emulator
