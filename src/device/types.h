// The types that planners and kernels share. NVRTC has no standard library, so this file includes nothing.
#pragma once

// Marks a function that a planner and its kernel both call.
#ifdef __CUDACC__
#define CHANWISE_SHARED __host__ __device__
#else
#define CHANWISE_SHARED
#endif

namespace chanwise {

using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

struct Float16 {
  u16 bits;
};

struct BFloat16 {
  u16 bits;
};

/// `Count` 16-bit values that move as one aligned access.
template <int Count>
struct alignas(2 * Count) Packet {
  u16 values[Count];
};

}  // namespace chanwise
