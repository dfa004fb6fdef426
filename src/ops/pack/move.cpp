#include "ops/pack/move.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <string>

#include "chanwise/error.h"
#include "device/arithmetic.h"
#include "runtime/cpu/threads.h"

namespace chanwise::pack {

std::vector<Piece> table_of(std::span<const std::int64_t> offsets, int element_bytes,
                            std::span<const void* const> tensors, const void* buffer) {
  if (2 * tensors.size() != offsets.size()) {
    throw InvalidArgument("the pack has " + std::to_string(offsets.size() / 2) + " tensors, but " +
                          std::to_string(tensors.size()) + " are given");
  }
  const i64 total = offsets.empty() ? 0 : offsets.back() * element_bytes;
  if (buffer == nullptr && total > 0) throw InvalidArgument("the buffer is null");
  const auto packed = reinterpret_cast<u64>(buffer);

  std::vector<Piece> table;
  table.reserve(offsets.size() + 1);
  i64 covered = 0;
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const i64 begin = offsets[2 * index] * element_bytes, end = offsets[2 * index + 1] * element_bytes;
    if (begin == end) continue;
    const auto tensor = reinterpret_cast<u64>(tensors[index]);
    if (tensor == 0) throw InvalidArgument("tensor " + std::to_string(index) + " is null");
    if (tensor < packed + total && packed < tensor + (end - begin)) {
      throw InvalidArgument("tensor " + std::to_string(index) + " shares memory with the buffer");
    }
    if (covered < begin) table.push_back({.tensor = 0, .begin = covered});
    table.push_back({.tensor = tensor, .begin = begin});
    covered = end;
  }
  if (covered < total) table.push_back({.tensor = 0, .begin = covered});
  table.push_back({.tensor = 0, .begin = total});
  return table;
}

std::vector<Launch> plan_move(std::span<const Piece> table, bool splits) {
  constexpr std::string_view file = "ops/pack/move.cu";
  static_assert(sizeof(Page) + sizeof(void*) <= 4096);
  if (std::ssize(table) + table.back().begin / chunk_bytes > std::numeric_limits<int>::max()) {
    throw InvalidArgument("the buffer is too large");
  }
  const auto pieces = static_cast<u32>(table.size() - 1);

  std::vector<Launch> launches;
  for (i64 first = 0; first < std::ssize(table); first += Page::capacity) {
    Page page{.count = lesser<i64>(Page::capacity, std::ssize(table) - first)};
    std::copy_n(&table[first], page.count, page.pieces);
    launches.push_back({.kernel = {.file = file, .entry = "pack_page"},
                        .blocks = 1,
                        .threads = threads,
                        .parameters = bytes_of(page),
                        .pointers = {workspace_slot},
                        .shifts = {static_cast<std::ptrdiff_t>(first * sizeof(Piece))}});
  }
  launches.push_back({.kernel = {.file = file, .entry = "pack_move"},
                      .blocks = first_block(pieces, table.back().begin),
                      .threads = threads,
                      .parameters = bytes_of(Move{.pieces = pieces, .splits = splits}),
                      .pointers = {workspace_slot, 0}});
  return launches;
}

void move_on_host(std::span<const Piece> table, bool splits, std::byte* buffer) {
  constexpr i64 task_bytes = 256 << 10;  // enough to hide the search for its first piece
  constexpr double bytes_per_cycle = 4;
  const i64 total = table.back().begin;
  cpu::share_out(ceil_div(total, task_bytes), static_cast<double>(total) / bytes_per_cycle, [&](cpu::Tasks& tasks) {
    while (const auto task = tasks.next()) {
      const i64 start = *task * task_bytes, stop = lesser(start + task_bytes, total);
      for (auto piece = std::ranges::upper_bound(table, start, {}, &Piece::begin) - 1; piece->begin < stop; ++piece) {
        const i64 begin = greater(piece->begin, start), bytes = lesser(piece[1].begin, stop) - begin;
        auto* const loose = reinterpret_cast<std::byte*>(piece->tensor + (begin - piece->begin));
        if (piece->tensor != 0) {
          std::memcpy(splits ? loose : buffer + begin, splits ? buffer + begin : loose, bytes);
        } else if (!splits) {
          std::memset(buffer + begin, 0, bytes);
        }
      }
    }
  });
}

}  // namespace chanwise::pack
