// Moves the pieces of a pack between their tensors and the buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "ops/pack/move_parameters.h"
#include "runtime/launch.h"

namespace chanwise::pack {

/// The pieces of a valid pack at these addresses, which it checks.
std::vector<Piece> table_of(std::span<const std::int64_t> offsets, int element_bytes,
                            std::span<const void* const> tensors, const void* buffer);

/// The last launch moves everything. Those before it write the table into the workspace, from their own arguments: a
/// copy from the host could wait for the stream, and a CUDA graph would read its source again at every replay.
/// The only operand is the buffer.
std::vector<Launch> plan_move(std::span<const Piece> table, bool splits);

void move_on_host(std::span<const Piece> table, bool splits, std::byte* buffer);

}  // namespace chanwise::pack
