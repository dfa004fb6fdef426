// The row kernels of one instruction set, under the rules in simd.h.
#include "simd/rows.h"
#include "simd/simd.h"

namespace chanwise::simd {
namespace {

enum class Move : std::uint8_t { load, add, store };

template <class T>
[[gnu::always_inline]] inline void copy_elements(Row to, Row from, i64 count) {
  for (i64 i = 0; i < count; ++i) __builtin_memcpy(to.data + i * to.step, from.data + i * from.step, sizeof(T));
}

template <class Stored, Move How>
[[gnu::always_inline]] inline void move_vector(std::byte* sums, std::byte* elements) {
  using T = Sum<Stored>;
  if constexpr (How == Move::load) store<T>(load<Stored>(elements), sums);
  if constexpr (How == Move::add) store<T>(load<T>(sums) + load<Stored>(elements), sums);
  if constexpr (How == Move::store) store<Stored>(load<T>(sums), elements);
}

/// For types that need no conversion.
template <class T, Move How>
void move_singly(Row sums, Row elements, i64 count) {
  for (i64 i = 0; i < count; ++i) {
    T& sum = *reinterpret_cast<T*>(sums.data + i * sums.step);
    T& element = *reinterpret_cast<T*>(elements.data + i * elements.step);
    (How == Move::store ? element : sum) = How == Move::store ? sum : How == Move::add ? T(sum + element) : element;
  }
}

/// 16-bit types are converted as vectors, for which they are gathered first.
template <class Stored, Move How>
void move_gathered(Row sums, Row elements, i64 count) {
  constexpr int batch = 4 * lanes_of<float>;
  alignas(vector_bytes) std::byte wide_bytes[batch * sizeof(float)];
  alignas(vector_bytes) std::byte narrow_bytes[batch * sizeof(Stored)];
  const Row wide{wide_bytes, sizeof(float)};
  const Row narrow{narrow_bytes, sizeof(Stored)};
  for (; count > 0; count -= batch, sums.data += batch * sums.step, elements.data += batch * elements.step) {
    const i64 size = count < batch ? count : batch;
    if constexpr (How == Move::store) copy_elements<float>(wide, sums, size);
    if constexpr (How != Move::store) copy_elements<Stored>(narrow, elements, size);
    for (int i = 0; i < size; i += lanes_of<float>) {
      move_vector<Stored, How == Move::add ? Move::load : How>(wide.data + i * wide.step,
                                                               narrow.data + i * narrow.step);
    }
    if constexpr (How == Move::store) copy_elements<Stored>(elements, narrow, size);
    if constexpr (How != Move::store) move_singly<float, How>(sums, wide, size);
  }
}

template <class Stored, Move How>
void move_floats(Row sums, Row elements, i64 count) {
  using T = Sum<Stored>;
  constexpr int lanes = lanes_of<T>;
  if (sums.step != sizeof(T) || elements.step != sizeof(Stored) || count < lanes) {
    if constexpr (sizeof(Stored) == 2) {
      return move_gathered<Stored, How>(sums, elements, count);
    } else {
      return move_singly<T, How>(sums, elements, count);
    }
  }
  // The last vector overlaps the one before, so its sums are read before any is changed.
  std::byte* const last_sums = sums.data + (count - lanes) * sizeof(T);
  alignas(vector_bytes) std::byte last[vector_bytes];
  if constexpr (How != Move::load) __builtin_memcpy(last, last_sums, vector_bytes);
  move_vector<Stored, How>(last, elements.data + (count - lanes) * sizeof(Stored));
  for (i64 i = 0; i < count - lanes; i += lanes) {
    move_vector<Stored, How>(sums.data + i * sizeof(T), elements.data + i * sizeof(Stored));
  }
  if constexpr (How != Move::store) __builtin_memcpy(last_sums, last, vector_bytes);
}

template <class Stored>
constexpr RowKernels floats{sizeof(Sum<Stored>), move_floats<Stored, Move::load>, move_floats<Stored, Move::add>,
                            move_floats<Stored, Move::store>};
template <class T>
constexpr RowKernels integers{sizeof(T), move_singly<T, Move::load>, move_singly<T, Move::add>,
                              move_singly<T, Move::store>};

RowKernels kernels_of(DType dtype) {
  // In the order of DType. A sum that wraps has the same bits whether it is signed or not.
  static constexpr RowKernels kernels[] = {floats<Float16>, floats<BFloat16>, floats<float>, floats<double>,
                                           integers<u32>,   integers<u8>,     integers<u8>,  integers<u16>,
                                           integers<u16>,   integers<u32>,    integers<u64>, integers<u64>};
  return kernels[static_cast<int>(dtype)];
}

}  // namespace

constinit const Rows CHANWISE_TARGET{.set = InstructionSet::CHANWISE_TARGET, .of = kernels_of};

}  // namespace chanwise::simd
