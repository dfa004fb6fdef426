// Makes hipRTC read a kernel as NVRTC does. It comes first in every translation unit.
#pragma once

// Headers that planners share with kernels have no annotations.
#pragma clang force_cuda_host_device begin

// Parameters are read where the launch put them in any case.
#undef __grid_constant__
#define __grid_constant__

// HIP's second argument counts wavefronts on a quarter of a multiprocessor, where the kernels mean blocks on all of it.
#undef __launch_bounds__
#ifdef CHANWISE_TWIN_LANES
// No block has more than `most_twinned_threads`, whatever it may on other cards. With room for two wavefronts, the
// matrix instructions use the ordinary registers.
#define __launch_bounds__(THREADS, ...) \
  __attribute__((amdgpu_flat_work_group_size(1, 2 * chanwise::most_twinned_threads), amdgpu_waves_per_eu(2)))
// To pass its parameters to a call, each lane would first copy them to memory.
#undef __noinline__
#define __noinline__ inline __attribute__((always_inline))
#else
#define __launch_bounds__(THREADS, ...) __attribute__((amdgpu_flat_work_group_size(1, THREADS)))
#endif
