#pragma once

#include <cstdint>

namespace chanwise::simd {

/// `baseline` is SSE2 on x86-64 and NEON on AArch64. Only x86-64 has the others, and tables for them.
enum class InstructionSet : std::uint8_t { baseline, avx2, avx512 };

bool is_supported(InstructionSet set);

/// AVX-512 VNNI, which sums four products of bytes in each lane.
bool has_byte_products();

}  // namespace chanwise::simd
