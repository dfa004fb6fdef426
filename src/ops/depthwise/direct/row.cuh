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
template <int Count, int First = 0, class Body>
__device__ __forceinline__ void unrolled(const Body& body) {
  if constexpr (Count > 32) {  // NVRTC allows a recursion only 200 levels
    unrolled<Count / 2, First>(body);
    unrolled<Count - Count / 2, First + Count / 2>(body);
  } else if constexpr (Count > 0) {
    unrolled<Count - 1, First>(body);
    body(Index<First + Count - 1>{});
  }
}

/// The widened values of a row, by column and then channel. With regions, each column's label travels with them.
template <int Columns>
struct Values {
  Sum at[Columns * CHANNELS];
  u32 labels[Columns];
};

/// sum += a * b, unless they come from pixels of different regions.
__device__ __forceinline__ void add_product(Sum& sum, Sum a, Sum b, const u32& input_label, const u32& output_label) {
  if constexpr (MASKED) {
    multiply_add_if_equal(sum, a, b, input_label, output_label);
  } else {
    sum += a * b;
  }
}

/// What one access moves of a tensor, or of a label map.
template <int Columns>
using Elements = Vector<Element, Columns * CHANNELS>;
template <int Columns>
struct alignas(lesser<int>(Columns * sizeof(Label), 16)) Labels {
  static constexpr int bytes = Columns * sizeof(Label);
  static constexpr int count = Columns;
  Choose<bytes == 1, u8, Choose<bytes == 2, u16, u32>> words[ceil_div(bytes, 4)];

  static __device__ Labels load(const Label* address) { return load_global(reinterpret_cast<const Labels*>(address)); }
  [[nodiscard]] __device__ u32 widened(int index) const {
    return sizeof(Label) == 4 ? words[index] : words[index / 4] >> index % 4 * 8 & 0xff;
  }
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
template <template <int> class AccessOf, int Grain, int First, int End, bool Empty = (First >= End)>
struct Fetched {
  static constexpr int end = lesser(End, round_up(First + 1, Grain));
  static constexpr int width = [] {
    int columns = 1;
    while (First / columns != (end - 1) / columns) columns *= 2;
    return columns;
  }();
  static constexpr int start = First / width * width;
  using Access = AccessOf<width>;
  static constexpr int channels = Access::count / width;

  Access access;
  Fetched<AccessOf, Grain, end, End> rest;

  /// Starts the loads. Absent columns are zero.
  template <class Address>
  __device__ __forceinline__ void fetch(const Presence<End, Grain>& presence, const Address& address_of) {
    access = presence.has(start) ? Access::load(address_of(start)) : Access{};
    rest.fetch(presence, address_of);
  }

  template <class T>
  __device__ __forceinline__ void widen_into(T* values) const {
#pragma unroll
    for (int i = First * channels; i < end * channels; ++i) values[i] = opaque(access.widened(i - start * channels));
    rest.widen_into(values);
  }
};

template <template <int> class AccessOf, int Grain, int First, int End>
struct Fetched<AccessOf, Grain, First, End, true> {
  template <class Address>
  __device__ void fetch(const Presence<End, Grain>& /*presence*/, const Address& /*address_of*/) {}
  template <class T>
  __device__ void widen_into(T* /*values*/) const {}
};

/// Asks the L2 cache for rows PREFETCH steps before their loads. A request costs more than a load, so each sector is
/// asked for once: a thread leaves its halo to its neighbours, and lanes that share a sector share out the columns.
template <int Columns, i64 Pitch>
class Prefetcher {
  static constexpr int in_sector = greater<int>(32 / (CHANNELS * sizeof(Element)), 1);

 public:
  /// The thread's own columns start at `first`, and the row ends before `end`. `distance` leads to the later row.
  __device__ Prefetcher(int first, int end, i64 distance) {
    const int share = Pitch == 1 ? 0 : thread_index() % in_sector;
    offset_ = distance + (first + share) * Pitch;
    columns_ = lesser(end - first, Columns) - share;
  }

  /// `exists` is about the later row.
  template <class T>
  __device__ __forceinline__ void ask(const T* row, bool exists) const {
#pragma unroll
    for (int column = 0; PREFETCH > 0 && column < Columns; column += in_sector)
      prefetch_if(exists && column < columns_, row + offset_ + column * Pitch);
  }

 private:
  i64 offset_;
  int columns_;
};

}  // namespace chanwise::depthwise::direct
