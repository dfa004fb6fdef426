// Whether our declaration of a function is called in the same way as its maker's.
#pragma once

#include <type_traits>

// A type as a call passes it: an enumeration is an int, and what a pointer to a struct points to does not matter.
template <class T>
struct Passed {
  using Type = std::conditional_t<std::is_enum_v<T>, int, std::conditional_t<std::is_class_v<T>, void, T>>;
};
template <class T>
struct Passed<T*> {
  using Type = typename Passed<std::remove_const_t<T>>::Type*;
};
template <class Returned, class... Parameters>
struct Passed<Returned(Parameters...)> {
  using Type = typename Passed<Returned>::Type(typename Passed<Parameters>::Type...);
};

template <class Ours, class Theirs>
constexpr bool agree = std::is_same_v<typename Passed<Ours>::Type, typename Passed<Theirs>::Type>;
