// A thread's share of a row, on its way between global memory and registers. The layouts differ only here: an access
// moves CHANNELS channels of one column, or a grain of neighbouring columns of one channel. The distances between
// columns are constants, so that all accesses to a row share one address register.
#pragma once

#include "device/vector.cuh"
#include "ops/depthwise/direct/piece.cuh"

namespace chanwise::depthwise::direct {

static_assert(CHANNELS == 1 || (INPUT_GRAIN == 1 && OUTPUT_GRAIN == 1));

template <int Value>
struct Index {
  static constexpr int value = Value;
  constexpr operator int() const { return Value; }
};

/// Calls `body` with each index below `Count` as a constant. Unrolling before the optimiser runs keeps compiles short.
template <int Count, class Body>
__device__ __forceinline__ void unrolled(const Body& body) {
  if constexpr (Count > 0) {
    unrolled<Count - 1>(body);
    body(Index<Count - 1>{});
  }
}

/// The widened values of a row, by column and then channel.
template <int Columns>
struct Values {
  Sum at[Columns * CHANNELS];
};

/// Which of a row's grains lie inside the tensor. None lies across its edge.
template <int Columns, int Grain>
struct Presence {
  static constexpr int words = ceil_div(Columns, 32 * Grain);
  u32 bits[words];

  /// The columns from `begin` to before `end`.
  static __device__ Presence between(int begin, int end) {
    const auto below = [](int bit) { return bit >= 32 ? ~0U : (1U << greater(bit, 0)) - 1; };
    Presence presence;
#pragma unroll
    for (int i = 0; i < words; ++i)
      presence.bits[i] = opaque(below(end / Grain - 32 * i) & ~below(begin / Grain - 32 * i));
    return presence;
  }

  /// These if the row exists, else none. One instruction turns seven bits into predicates, so they are made afresh for
  /// each row: to keep them, as the compiler would, costs several instructions each.
  [[nodiscard]] __device__ Presence in_row(bool exists) const {
    Presence presence;
#pragma unroll
    for (int i = 0; i < words; ++i) presence.bits[i] = opaque(exists ? bits[i] : 0);
    return presence;
  }

  [[nodiscard]] __device__ bool has(int column) const {
    return (bits[column / Grain / 32] >> column / Grain % 32 & 1) != 0;
  }
};

/// Columns `First` to before `End` as they came from memory. Where only part of a grain is wanted, the access shrinks.
template <int Grain, int First, int End, bool Empty = (First >= End)>
struct Fetched {
  static constexpr int end = lesser(End, round_up(First + 1, Grain));
  static constexpr int width = [] {
    int columns = 1;
    while (First / columns != (end - 1) / columns) columns *= 2;
    return columns;
  }();
  static constexpr int start = First / width * width;
  using Access = Vector<Element, width * CHANNELS>;

  Access access;
  Fetched<Grain, end, End> rest;

  /// Starts the loads. Absent columns are zero.
  template <class Address>
  __device__ __forceinline__ void fetch(const Presence<End, Grain>& presence, const Address& address_of) {
    access = presence.has(start) ? Access::load(address_of(start)) : Access{};
    rest.fetch(presence, address_of);
  }

  __device__ __forceinline__ void widen_into(Sum* values) const {
#pragma unroll
    for (int i = First * CHANNELS; i < end * CHANNELS; ++i) values[i] = opaque(access.widened(i - start * CHANNELS));
    rest.widen_into(values);
  }
};

template <int Grain, int First, int End>
struct Fetched<Grain, First, End, true> {
  template <class Address>
  __device__ void fetch(const Presence<End, Grain>& /*presence*/, const Address& /*address_of*/) {}
  __device__ void widen_into(Sum* /*values*/) const {}
};

}  // namespace chanwise::depthwise::direct
