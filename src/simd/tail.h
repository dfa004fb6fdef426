// A loop over whole vectors and a last, partial one, with a single body. It is under the rules in simd.h.
#pragma once

#include "simd/simd.h"

namespace chanwise::simd {
namespace {

template <class T>
struct AllLanes {
  [[gnu::always_inline]] Vector<T> load(const T* from) const { return {from, stdx::element_aligned}; }
  [[gnu::always_inline]] void store(const Vector<T>& values, T* to) const { values.copy_to(to, stdx::element_aligned); }
  [[gnu::always_inline]] Vector<T> only(const Vector<T>& values) const { return values; }
};

/// The other lanes touch no memory, and are zero in what `load` and `only` return.
template <class T>
struct SomeLanes {
  typename Vector<T>::mask_type mask;

  [[gnu::always_inline]] Vector<T> load(const T* from) const {
    Vector<T> values = 0;
    where(mask, values).copy_from(from, stdx::element_aligned);
    return values;
  }
  [[gnu::always_inline]] void store(const Vector<T>& values, T* to) const {
    where(mask, values).copy_to(to, stdx::element_aligned);
  }
  [[gnu::always_inline]] Vector<T> only(Vector<T> values) const {
    where(!mask, values) = 0;
    return values;
  }
};

/// Calls `body(index, lanes)` for each vector from `first` up to `end`.
template <class T>
[[gnu::always_inline]] inline void for_vectors(i64 first, i64 end, const auto& body) {
  for (; first + lanes_of<T> <= end; first += lanes_of<T>) body(first, AllLanes<T>{});
  if (first == end) return;
  const Vector<T> lane([](auto index) { return static_cast<T>(index); });
  body(first, SomeLanes<T>{lane < static_cast<T>(end - first)});
}

}  // namespace
}  // namespace chanwise::simd
