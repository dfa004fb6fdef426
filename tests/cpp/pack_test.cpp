// The parameter pack on the CPU, in the emulator and on a GPU, against a loop over its definition.
#include "chanwise/pack.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>
#include <string>
#include <vector>

#include "emulator/emulator.h"
#include "ops/pack/move.h"
#include "runtime/gpu/compiler.h"
#include "runtime/gpu/runtime.h"
#include "runtime/gpu/tools.h"

namespace chanwise {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using Integers = std::vector<std::int64_t>;
using Bytes = std::vector<u8>;

struct Row {
  int element_bytes;
  Integers counts;
  std::int64_t alignment = 1;
};

std::vector<Row> rows() {
  constexpr std::int64_t chunk = pack::chunk_bytes;
  std::mt19937 random(1);
  const auto drawn = [&](std::size_t count, int most) {
    Integers counts(count);
    for (std::int64_t& value : counts) value = static_cast<std::int64_t>(random() % most);
    return counts;
  };
  return {{4, {1, 9, 2}, 16},
          {1, {1}},
          {2, {0, 5, 0, 0, 7, 0}, 64},
          {1, {chunk, chunk - 1, 1, 2 * chunk + 1, chunk - 1, 3 * chunk}},
          {8, {3, chunk, 1}, 4 * chunk},
          {1, drawn(600, 400)},
          {1, Integers(pack::Page::capacity - 1, 3)},
          {1, Integers(pack::Page::capacity, 3)},
          {2, drawn(300, 200), 16},
          {4, drawn(24, 20'000)}};
}

// One allocation with the buffer and then the tensors, each at an odd place among bytes that must not change.
struct Arena {
  explicit Arena(const Row& row) : offsets(pack_offsets(row.element_bytes, row.counts, row.alignment)) {
    std::mt19937 random(2);
    buffer = row.element_bytes * (random() % 16);
    std::size_t end = buffer + offsets.back() * row.element_bytes;
    for (const std::int64_t count : row.counts) {
      tensors.push_back(end + row.element_bytes * (1 + random() % 16));
      end = tensors.back() + count * row.element_bytes;
    }
    bytes.resize(end + 16);
    for (u8& byte : bytes) byte = 1 + random() % 255;
  }

  [[nodiscard]] Bytes wanted(int element_bytes, bool splits) const {
    Bytes result = bytes;
    if (!splits) std::fill_n(&result[buffer], offsets.back() * element_bytes, 0);
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      const std::size_t packed = buffer + offsets[2 * index] * element_bytes, loose = tensors[index];
      const std::int64_t length = (offsets[2 * index + 1] - offsets[2 * index]) * element_bytes;
      std::copy_n(&bytes[splits ? packed : loose], length, &result[splits ? loose : packed]);
    }
    return result;
  }

  [[nodiscard]] std::vector<void*> tensors_in(void* memory) const {
    std::vector<void*> addresses;
    for (const std::size_t at : tensors) addresses.push_back(static_cast<u8*>(memory) + at);
    return addresses;
  }

  Integers offsets;
  std::size_t buffer;
  std::vector<std::size_t> tensors;
  Bytes bytes;
};

// `run` changes the arena's bytes.
void check_rows(const auto& run) {
  for (int number = 0; const Row& row : rows()) {
    for (const bool splits : {false, true}) {
      Arena arena(row);
      const Bytes wanted = arena.wanted(row.element_bytes, splits);
      run(row, Pack(row.element_bytes, row.counts, arena.offsets), arena, splits);
      EXPECT_TRUE(arena.bytes == wanted) << "row " << number << (splits ? ", split" : ", concat");
    }
    ++number;
  }
}

void run_in(void* memory, const Pack& pack, const Arena& arena, bool splits, Device device, void* workspace) {
  u8* const buffer = static_cast<u8*>(memory) + arena.buffer;
  if (splits) return pack.split(buffer, arena.tensors_in(memory), device, workspace);
  pack.concat(arena.tensors_in(memory), buffer, device, workspace);
}

TEST(CpuPack, MatchesTheDefinition) {
  check_rows([](const Row&, const Pack& pack, Arena& arena, bool splits) {
    run_in(arena.bytes.data(), pack, arena, splits, Device::cpu(), nullptr);
  });
}

TEST(GpuPack, MatchesTheDefinition) {
  if (gpu::device_count(Device::Kind::cuda) == 0) GTEST_SKIP() << "needs a GPU";
  check_rows([](const Row&, const Pack& pack, Arena& arena, bool splits) {
    gpu::Memory memory(Device::cuda(), arena.bytes.size());
    const gpu::Memory workspace(Device::cuda(), pack.workspace_bytes());
    memory.upload(arena.bytes.data());
    run_in(memory.data(), pack, arena, splits, Device::cuda(), workspace.data());
    memory.download(arena.bytes.data());
  });
}

// Each tensor is a buffer of its own, so a read of one byte beyond it is a fault.
TEST(EmulatedPack, MatchesTheDefinition) {
  check_rows([](const Row& row, const Pack& pack, Arena& arena, bool splits) {
    const std::vector<void*> tensors = arena.tensors_in(arena.bytes.data());
    u8* const buffer = &arena.bytes[arena.buffer];
    Bytes workspace(pack.workspace_bytes(), 0xff);
    std::vector<emulator::Buffer> buffers{{workspace.data(), workspace.size(), true},
                                          {buffer, static_cast<std::size_t>(pack.size() * row.element_bytes), !splits}};
    for (std::size_t index = 0; index < tensors.size(); ++index) {
      buffers.push_back({tensors[index], static_cast<std::size_t>(row.counts[index] * row.element_bytes), splits});
    }
    const auto table = pack::table_of(arena.offsets, row.element_bytes, tensors, buffer);
    for (const Launch& launch : pack::plan_move(table, splits))
      emulator::run(launch, {buffer}, workspace.data(), buffers);
  });
}

TEST(KernelBudget, ThePackKeepsEverythingInRegisters) {
  for (const Launch& launch : pack::plan_move(std::array<pack::Piece, 1>{}, false)) {
    for (const int architecture : {75, 90}) {
      const Compiled compiled = gpu::compile(launch.kernel, {.architecture = architecture});
      EXPECT_EQ(compiled.spill_bytes + compiled.stack_bytes, 0) << launch.kernel.entry;
      EXPECT_LE(compiled.registers, 64) << launch.kernel.entry;  // or fewer than four blocks share a multiprocessor
    }
  }
}

TEST(Pack, OffsetsFollowTheAlignment) {
  EXPECT_THAT(pack_offsets(4, Integers{1, 9, 2}, 16), ElementsAre(0, 1, 4, 13, 16, 18));
  EXPECT_THAT(pack_offsets(4, Integers{1, 9, 2}, 2), ElementsAre(0, 1, 1, 10, 10, 12));
  EXPECT_THAT(pack_offsets(2, Integers{1, 0}, 8), ElementsAre(0, 1, 4, 4));
}

TEST(Pack, RefusesBeforeItWrites) {
  const auto refuses = [](const auto& action, const std::string& words) {
    EXPECT_THAT(action, ThrowsMessage<InvalidArgument>(HasSubstr(words)));
  };
  const Integers counts{2, 3};
  refuses([&] { pack_offsets(4, counts, 12); }, "power of two");
  refuses([&] { pack_offsets(0, counts); }, "element's size");
  refuses([&] { pack_offsets(4, Integers{-1}); }, "negative");
  refuses([&] { pack_offsets(1, Integers{1LL << 60, 1LL << 60}); }, "too large");
  refuses([&] { return Pack(8, Integers{1LL << 59}, {0, 1LL << 59}); }, "too large");
  refuses([&] { return Pack(1, counts, {0, 2, 2}); }, "a begin and an end");
  refuses([&] { return Pack(1, counts, {3, 5, 0, 3}); }, "in order");
  refuses([&] { return Pack(1, counts, {0, 2, 1, 4}); }, "not overlap");
  refuses([&] { return Pack(1, counts, {0, 2, 2, 6}); }, "has 3 elements");

  const Pack pack(1, counts, {0, 2, 2, 5});
  Bytes buffer(5, 7), tensor(3, 1);
  using Tensors = std::vector<const void*>;
  refuses([&] { pack.concat(Tensors{tensor.data()}, buffer.data()); }, "has 2 tensors");
  refuses([&] { pack.concat(Tensors{tensor.data(), nullptr}, buffer.data()); }, "tensor 1 is null");
  refuses([&] { pack.concat(Tensors{tensor.data(), &buffer[2]}, buffer.data()); }, "tensor 1 shares memory");
  refuses([&] { pack.concat(Tensors(2, tensor.data()), nullptr); }, "buffer is null");
  refuses([&] { pack.concat(Tensors(2, tensor.data()), buffer.data(), Device::cuda()); }, "workspace");
  EXPECT_EQ(buffer, Bytes(5, 7));
}

}  // namespace
}  // namespace chanwise
