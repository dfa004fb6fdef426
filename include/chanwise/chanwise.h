/* chanwise in C99, for any language that can call C. docs/c/c.md is its manual.
 *
 * Describe a problem, plan it for a device, and run the plan on any buffers of that description. Every function is
 * thread-safe, and none throws. One that fails has written nothing but, where it makes an object, a null pointer. */
#ifndef CHANWISE_CHANWISE_H
#define CHANWISE_CHANWISE_H

#include <stddef.h>
#include <stdint.h>

#define CHANWISE_VERSION_MAJOR 0
#define CHANWISE_VERSION_MINOR 1
#define CHANWISE_VERSION_PATCH 0
#define CHANWISE_VERSION (CHANWISE_VERSION_MAJOR * 10000 + CHANWISE_VERSION_MINOR * 100 + CHANWISE_VERSION_PATCH)

#ifdef __cplusplus
extern "C" {
#endif

/* The CHANWISE_VERSION of the library that is loaded. */
int chanwise_version(void);

typedef enum chanwise_status {
  CHANWISE_OK,
  CHANWISE_INVALID_ARGUMENT, /* The caller's mistake, found before any launch. */
  CHANWISE_DEVICE_ERROR,     /* The driver, the compiler or the GPU is missing, or failed. */
  CHANWISE_OUT_OF_MEMORY,
  CHANWISE_INTERNAL_ERROR
} chanwise_status;

/* The message of this thread's last failure, valid until its next one. */
const char* chanwise_last_error(void);

typedef enum chanwise_dtype {
  CHANWISE_FLOAT16,
  CHANWISE_BFLOAT16,
  CHANWISE_FLOAT32,
  CHANWISE_FLOAT64,
  CHANWISE_INT32,
  CHANWISE_INT8,
  CHANWISE_UINT8,
  CHANWISE_INT16,
  CHANWISE_UINT16,
  CHANWISE_UINT32,
  CHANWISE_INT64,
  CHANWISE_UINT64
} chanwise_dtype;

/* An operand without its address. The axes of an image are (batch, channels, spatial...), whatever its strides. */
typedef struct chanwise_view {
  const char* name; /* One of the operator's, such as "input". */
  int32_t dtype;    /* A chanwise_dtype. */
  int32_t rank;
  const int64_t* sizes;
  const int64_t* strides; /* In elements. Null stands for row-major order. */
  int32_t alignment;      /* A power of two, up to 16, that divides its address. 0 stands for 16. */
} chanwise_view;

/* One pass of one operator, on operands of known views. */
typedef struct chanwise_problem chanwise_problem;

/* `call` is the operator's name and its options, as in a problem line: "depthwise padding=same activation=relu".
 * Results that are not among the views are dense, in the input's layout. Nothing that is passed need outlive the call.
 */
chanwise_status chanwise_problem_create(const char* call, const chanwise_view* views, size_t count,
                                        chanwise_problem** problem);
void chanwise_problem_destroy(chanwise_problem* problem);

/* The view of any operand, a result's too. Its pointers are valid as long as the problem. */
chanwise_status chanwise_problem_view(const chanwise_problem* problem, const char* name, chanwise_view* view);
/* The whole problem line, valid as long as the problem. */
const char* chanwise_problem_line(const chanwise_problem* problem);

typedef enum chanwise_device_kind { CHANWISE_CPU, CHANWISE_CUDA, CHANWISE_HIP } chanwise_device_kind;

typedef struct chanwise_device {
  int32_t kind; /* A chanwise_device_kind. */
  int32_t index;
} chanwise_device;

enum {
  CHANWISE_ALLOW_SPLIT = 1,    /* Lets float32 run on tensor cores. */
  CHANWISE_BATCH_INVARIANT = 2 /* An image's results have the same bits in a batch of any size. */
};

typedef struct chanwise_options {
  const char* algorithm;         /* Null for the fastest. */
  const size_t* workspace_limit; /* In bytes. Null for none. */
  uint32_t flags;
} chanwise_options;

/* A problem with its algorithm chosen and its kernels loaded. It may outlive the problem. */
typedef struct chanwise_plan chanwise_plan;

/* `options` may be null. */
chanwise_status chanwise_plan_create(const chanwise_problem* problem, chanwise_device device,
                                     const chanwise_options* options, chanwise_plan** plan);
void chanwise_plan_destroy(chanwise_plan* plan);

const char* chanwise_plan_algorithm(const chanwise_plan* plan);
size_t chanwise_plan_workspace_bytes(const chanwise_plan* plan);

/* The address of an operand's first element. Only results are written. */
typedef struct chanwise_buffer {
  const char* name;
  const void* data;
} chanwise_buffer;

/* `workspace` is scratch memory on the plan's device, aligned to 16 bytes, or null if none is needed. On a GPU this
 * only launches kernels on `stream`, a CUstream or a hipStream_t. On the CPU it uses OpenMP's threads. */
chanwise_status chanwise_plan_run(const chanwise_plan* plan, const chanwise_buffer* buffers, size_t count,
                                  void* workspace, void* stream);

/* The parameter pack: the places of many contiguous tensors in one flat buffer. */
typedef struct chanwise_pack chanwise_pack;

/* `counts` has each tensor's number of elements. `offsets` has a begin and an end for each, in elements, or is null
 * for tensors that lie back to back. */
chanwise_status chanwise_pack_create(int element_bytes, const int64_t* counts, const int64_t* offsets, size_t tensors,
                                     chanwise_pack** pack);
void chanwise_pack_destroy(chanwise_pack* pack);

/* The buffer's number of elements, and the workspace that a GPU needs. */
int64_t chanwise_pack_size(const chanwise_pack* pack);
size_t chanwise_pack_workspace_bytes(const chanwise_pack* pack);

/* Copies the tensors into the buffer, with zeros in the gaps, and the reverse. */
chanwise_status chanwise_pack_concat(const chanwise_pack* pack, const void* const* tensors, void* buffer,
                                     chanwise_device device, void* workspace, void* stream);
chanwise_status chanwise_pack_split(const chanwise_pack* pack, const void* buffer, void* const* tensors,
                                    chanwise_device device, void* workspace, void* stream);

#ifdef __cplusplus
}
#endif

#endif
