// CUDA's keywords, for the host compiler.
#pragma once

#define __CUDA_ARCH__ 800

#define __host__
#define __device__
#define __global__ inline  // so that only the entry in use is compiled
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __grid_constant__
#define __launch_bounds__(...)  // compiler.cpp reads them from the text

// NVRTC knows it without a header.
extern "C" void* memcpy(void* to, const void* from, decltype(sizeof 0) bytes) noexcept;

// And these. It also fuses a product with a sum unasked, which the host compiler does not.
namespace chanwise {
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
}  // namespace chanwise
