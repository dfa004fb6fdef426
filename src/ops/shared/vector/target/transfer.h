// Between an operand of any type and strides, and vectors of sums in scratch memory. Adjacent lanes move as they are,
// contiguous rows are transposed in registers, and anything else moves element by element.
#pragma once

#include "ops/shared/vector/kernels.h"
#include "simd/simd.h"

namespace chanwise::packing {
namespace {

using namespace simd;

/// Within each `Span` lanes: every second group of `Granule` lanes of `a`, from group `Odd` on, then those of `b`.
template <int Granule, int Span, int Odd, class T, int... Lane>
[[gnu::always_inline]] inline Vector<T> unzip(const Vector<T>& a, const Vector<T>& b,
                                              std::integer_sequence<int, Lane...> /*lanes*/) {
  using Index = typename Bits<T>::value_type;
  constexpr auto source = [](int lane) {
    const int place = (lane % Span / Granule * 2 + Odd) * Granule + lane % Granule;
    const int index = place / Span * lanes_of<T> + lane / Span * Span + place % Span;
    return static_cast<Index>(index);
  };
#ifdef __clang__
  return bits_as<Vector<T>>(__builtin_shufflevector(bits_as<Raw<T>>(a), bits_as<Raw<T>>(b), source(Lane)...));
#else
  return bits_as<Vector<T>>(__builtin_shuffle(bits_as<Raw<T>>(a), bits_as<Raw<T>>(b), Raw<Index>{source(Lane)...}));
#endif
}

/// First within 16 bytes and then of 16-byte groups, because each such shuffle is one instruction on every target.
template <class T, int Distance = 1>
[[gnu::always_inline]] inline void transpose(Vector<T> (&rows)[lanes_of<T>]) {
  constexpr int lanes = lanes_of<T>;
  if constexpr (Distance < lanes) {
    constexpr int group = 16 / sizeof(T);
    constexpr int granule = Distance < group ? 1 : group;
    constexpr int span = Distance < group ? group : lanes;
#pragma GCC unroll 16
    for (int row = 0; row < lanes; ++row) {
      if ((row & Distance) != 0) continue;
      const Vector<T> a = rows[row];
      const Vector<T> b = rows[row + Distance];
      rows[row] = unzip<granule, span, 0, T>(a, b, std::make_integer_sequence<int, lanes>{});
      rows[row + Distance] = unzip<granule, span, 1, T>(a, b, std::make_integer_sequence<int, lanes>{});
    }
    transpose<T, 2 * Distance>(rows);
  }
}

template <class Stored, bool Packs, class T = Sum<Stored>>
struct Mover {
  static constexpr int lanes = lanes_of<T>;

  [[gnu::always_inline]] static Vector<T> read(const std::byte* memory) {
    if constexpr (std::is_integral_v<Stored>) {
      return load_integers<Stored, T>(memory);
    } else {
      return load<Stored>(memory);
    }
  }

  [[gnu::always_inline]] static void write(const Vector<T>& values, std::byte* memory) {
    if constexpr (std::is_integral_v<Stored>) {
      store_integers<Stored, T>(values, memory);
    } else {
      store<Stored>(values, memory);
    }
  }

  [[gnu::always_inline]] static void move_vector(std::byte* memory, std::byte* packed) {
    if constexpr (Packs) {
      store<T>(read(memory), packed);
    } else {
      write(load<T>(packed), memory);
    }
  }

  [[gnu::always_inline]] static void move_square(const Transfer& box, int used, std::byte* memory, std::byte* packed) {
    Vector<T> square[lanes];
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) {
      square[i] = !Packs ? load<T>(packed + i * vector_bytes) : i < used ? read(memory + box.offsets[i]) : 0;
    }
    transpose<T>(square);
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) {
      if (Packs) store<T>(square[i], packed + i * vector_bytes);
      if (!Packs && i < used) write(square[i], memory + box.offsets[i]);
    }
  }

  // Through a buffer of several vectors, because a load waits long for narrower stores that have just been made.
  static void move_elements(const Transfer& box, std::byte* memory, i64 stride, std::byte* packed, i64 count) {
    constexpr int batch = 16;
    alignas(vector_bytes) std::byte buffer[batch][lanes * sizeof(Stored)] = {};
    for (; count > 0; count -= batch, memory += batch * stride, packed += batch * vector_bytes) {
      const int size = count < batch ? static_cast<int>(count) : batch;
      for (int i = 0; !Packs && i < size; ++i) move_vector(buffer[i], packed + i * vector_bytes);
      for (int lane = 0; lane < box.lanes; ++lane) {
        std::byte* element = memory + box.offsets[lane];
        for (int i = 0; i < size; ++i, element += stride) {
          std::byte* const buffered = buffer[i] + lane * sizeof(Stored);
          __builtin_memcpy(Packs ? buffered : element, Packs ? element : buffered, sizeof(Stored));
        }
      }
      for (int i = 0; Packs && i < size; ++i) move_vector(buffer[i], packed + i * vector_bytes);
    }
  }

  static void move_row(const Transfer& box, std::byte* memory, std::byte* packed) {
    const i64 count = box.sizes[2];
    const i64 stride = box.strides[2];
    if (box.adjacent) {
      for (i64 i = 0; i < count; ++i) move_vector(memory + i * stride, packed + i * vector_bytes);
    } else if (stride == sizeof(Stored) && count >= lanes) {
      const int used = box.lanes;
      for (i64 next = 0; next < count; next += lanes) {
        const i64 i = next + lanes <= count ? next : count - lanes;  // The last square overlaps the one before.
        move_square(box, used, memory + i * stride, packed + i * vector_bytes);
      }
    } else {
      move_elements(box, memory, stride, packed, count);
    }
  }
};

/// Lanes that are channels of one tile have the same labels.
template <class T, class Label>
void pack_labels(const Transfer& box, std::byte* memory, std::byte* packed) {
  using Bit = typename Bits<T>::value_type;
  bool shared = true;
  for (int lane = 1; lane < box.lanes; ++lane) shared = shared && box.offsets[lane] == box.offsets[0];
  for (i64 i = 0; i < box.sizes[2]; ++i, memory += box.strides[2], packed += vector_bytes) {
    const auto label = [&](int lane) {
      return static_cast<Bit>(*reinterpret_cast<const Label*>(memory + box.offsets[lane]));
    };
    store<T>(bits_as<Vector<T>>(Bits<T>(label(0))), packed);
    for (int lane = 1; !shared && lane < box.lanes; ++lane) {
      const Bit bits = label(lane);
      __builtin_memcpy(packed + lane * sizeof bits, &bits, sizeof bits);
    }
  }
}

template <class T, bool Packs>
void transfer(const Transfer& box) {
  auto* move_row = Mover<T, Packs>::move_row;
  if constexpr (std::is_same_v<T, float>) {
    if (box.dtype == DType::float16) move_row = Mover<Float16, Packs>::move_row;
    if (box.dtype == DType::bfloat16) move_row = Mover<BFloat16, Packs>::move_row;
  }
  if (box.dtype == DType::int8) move_row = Mover<i8, Packs, T>::move_row;
  if (box.dtype == DType::int32) move_row = Mover<int, Packs, T>::move_row;
  if (box.dtype == DType::uint32) move_row = pack_labels<T, u32>;
  if (box.dtype == DType::uint8) move_row = pack_labels<T, u8>;
  for (i64 plane = 0; plane < box.sizes[0]; ++plane) {
    for (i64 row = 0; row < box.sizes[1]; ++row) {
      move_row(box, box.memory + plane * box.strides[0] + row * box.strides[1],
               box.packed.data + plane * box.packed.steps[0] + row * box.packed.steps[1]);
    }
  }
}

}  // namespace
}  // namespace chanwise::packing
