/* libchanwise_torch.so: chanwise for programs that use libtorch without Python.
 *
 * Loading the library registers the operator that AOTInductor's packages call, on the CPU and for CUDA. So a program
 * need only link it, and these functions are optional. They are thread-safe. */
#ifndef CHANWISE_TORCH_H
#define CHANWISE_TORCH_H

#ifdef __cplusplus
extern "C" {
#endif

/* As chanwise.torch.enable() and disable(): whether PyTorch's own convolutions run on chanwise, where it has a fast
 * kernel. Make the first call before any convolution runs. Returns 0 if this libtorch does not allow it, and else 1. */
int chanwise_torch_enable(int on);

/* How often each algorithm has run, such as "direct=17 torch=2". Convolutions that fell back to PyTorch count under
 * "torch". The text lasts until this thread's next call. */
const char* chanwise_torch_counters(void);

#ifdef __cplusplus
}
#endif

#endif
