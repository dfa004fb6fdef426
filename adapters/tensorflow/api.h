// The part of TensorFlow's C interface that an operator needs. It is found in the running process.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "runtime/shared_library.h"

namespace chanwise::tensorflow {

struct Status;
struct Tensor;
struct OpBuilder;
struct KernelBuilder;
struct Construction;  // of a kernel
struct Context;       // of one run of it
struct ShapeContext;

// TF_Code and TF_DataType.
inline constexpr int invalid_argument = 3, resource_exhausted = 8, internal = 13;
inline constexpr int float32 = 1, float64 = 2, bfloat16 = 14, float16 = 19;

#define CHANWISE_FUNCTION(member, name, ...) \
  std::add_pointer_t<__VA_ARGS__> member = library.function<__VA_ARGS__>("TF_" #name)

struct Api {
  SharedLibrary library;

  CHANWISE_FUNCTION(new_status, NewStatus, Status*());
  CHANWISE_FUNCTION(delete_status, DeleteStatus, void(Status*));
  CHANWISE_FUNCTION(set_status, SetStatus, void(Status*, int code, const char* message));
  CHANWISE_FUNCTION(code, GetCode, int(const Status*));
  CHANWISE_FUNCTION(message, Message, const char*(const Status*));

  CHANWISE_FUNCTION(delete_tensor, DeleteTensor, void(Tensor*));
  CHANWISE_FUNCTION(type, TensorType, int(const Tensor*));
  CHANWISE_FUNCTION(rank, NumDims, int(const Tensor*));
  CHANWISE_FUNCTION(size, Dim, std::int64_t(const Tensor*, int axis));
  CHANWISE_FUNCTION(data, TensorData, void*(const Tensor*));

  CHANWISE_FUNCTION(new_op, NewOpDefinitionBuilder, OpBuilder*(const char* name));
  CHANWISE_FUNCTION(add_attribute, OpDefinitionBuilderAddAttr, void(OpBuilder*, const char*));
  CHANWISE_FUNCTION(add_input, OpDefinitionBuilderAddInput, void(OpBuilder*, const char*));
  CHANWISE_FUNCTION(add_output, OpDefinitionBuilderAddOutput, void(OpBuilder*, const char*));
  CHANWISE_FUNCTION(set_shape_function, OpDefinitionBuilderSetShapeInferenceFunction,
                    void(OpBuilder*, void (*)(ShapeContext*, Status*)));
  CHANWISE_FUNCTION(unknown_shape, ShapeInferenceContextSetUnknownShape, void(ShapeContext*, Status*));
  CHANWISE_FUNCTION(register_op, RegisterOpDefinition, void(OpBuilder*, Status*));

  CHANWISE_FUNCTION(new_kernel, NewKernelBuilder,
                    KernelBuilder*(const char* op, const char* device, void* (*create)(Construction*),
                                   void (*compute)(void*, Context*), void (*destroy)(void*)));
  CHANWISE_FUNCTION(register_kernel, RegisterKernelBuilder, void(const char* name, KernelBuilder*, Status*));
  CHANWISE_FUNCTION(attribute_size, OpKernelConstruction_GetAttrSize,
                    void(Construction*, const char* name, std::int32_t* items, std::int32_t* bytes, Status*));
  CHANWISE_FUNCTION(string_attribute, OpKernelConstruction_GetAttrString,
                    void(Construction*, const char* name, char* text, std::size_t bytes, Status*));
  CHANWISE_FUNCTION(fail_construction, OpKernelConstruction_Failure, void(Construction*, Status*));

  CHANWISE_FUNCTION(input_count, NumInputs, int(Context*));
  CHANWISE_FUNCTION(input, GetInput, void(Context*, int index, Tensor**, Status*));
  CHANWISE_FUNCTION(allocate_output, AllocateOutput,
                    Tensor*(Context*, int index, int type, const std::int64_t* sizes, int rank, std::size_t bytes,
                            Status*));
  CHANWISE_FUNCTION(fail, OpKernelContext_Failure, void(Context*, Status*));
};

#undef CHANWISE_FUNCTION

}  // namespace chanwise::tensorflow
