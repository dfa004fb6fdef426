// How the emulator calls a compiled kernel. Compiled into both sides, so it includes nothing.
#pragma once

namespace chanwise::emulator {

inline constexpr int max_block_threads = 1024;

struct Entry {
  int max_threads;
  int parameter_bytes;
  int pointer_count;
  void (*call)(const void* parameters, void* const* pointers);
};

/// Converts to any pointer, so that a list of addresses fits any kernel's signature.
struct AnyPointer {
  void* address;

  template <class T>
  operator T*() const {
    return static_cast<T*>(address);
  }
};

template <auto Function, class Signature = decltype(Function)>
struct EntryOf;

template <auto Function, class Parameters, class... Pointers>
struct EntryOf<Function, void (*)(Parameters, Pointers...)> {
  /// Takes the arguments of the kernel's __launch_bounds__.
  static constexpr Entry bounded_by(int threads = max_block_threads, int /*resident_blocks*/ = 1) {
    return {threads, sizeof(Parameters), sizeof...(Pointers), call<>};
  }

  template <class... Unpacked>
  static void call(const void* parameters, void* const* pointers, Unpacked... unpacked) {
    if constexpr (sizeof...(Unpacked) == sizeof...(Pointers)) {
      Function(*static_cast<const Parameters*>(parameters), unpacked...);
    } else {
      call(parameters, pointers + 1, unpacked..., AnyPointer{*pointers});
    }
  }
};

}  // namespace chanwise::emulator
