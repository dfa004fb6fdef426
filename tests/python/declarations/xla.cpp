// Succeeds if our declarations of XLA's interface are those of jaxlib's header.
#include <xla/ffi/api/c_api.h>

#include "xla/api.h"

using namespace chanwise::xla;

// NOLINTBEGIN(bugprone-macro-parentheses, bugprone-sizeof-expression)
#define SAME_VALUE(OURS, THEIRS) static_assert(static_cast<int>(OURS) == XLA_FFI_##THEIRS)
#define SAME_FIELD(OURS, FIELD, THEIRS, THEIR_FIELD)                                \
  static_assert(offsetof(OURS, FIELD) == offsetof(XLA_FFI_##THEIRS, THEIR_FIELD) && \
                sizeof(OURS::FIELD) == sizeof(XLA_FFI_##THEIRS::THEIR_FIELD))
#define SAME_SIZE(OURS, THEIRS) static_assert(OURS{}.header.struct_size == XLA_FFI_##THEIRS##_STRUCT_SIZE)

static_assert(major_version == XLA_FFI_API_MAJOR && minor_version <= XLA_FFI_API_MINOR);
SAME_VALUE(Code::invalid_argument, Error_Code_INVALID_ARGUMENT);
SAME_VALUE(Code::resource_exhausted, Error_Code_RESOURCE_EXHAUSTED);
SAME_VALUE(Code::internal, Error_Code_INTERNAL);
SAME_VALUE(Stage::execute, ExecutionStage_EXECUTE);
SAME_VALUE(Array::kind, AttrType_ARRAY);
SAME_VALUE(Scalar::kind, AttrType_SCALAR);
SAME_VALUE(String::kind, AttrType_STRING);
SAME_VALUE(Extension::asks_for_metadata, Extension_Metadata);
SAME_VALUE(ElementType::s16, DataType_S16);
SAME_VALUE(ElementType::s32, DataType_S32);
SAME_VALUE(ElementType::s64, DataType_S64);
SAME_VALUE(ElementType::u16, DataType_U16);
SAME_VALUE(ElementType::u32, DataType_U32);
SAME_VALUE(ElementType::u64, DataType_U64);
SAME_VALUE(ElementType::f16, DataType_F16);
SAME_VALUE(ElementType::f32, DataType_F32);
SAME_VALUE(ElementType::f64, DataType_F64);
SAME_VALUE(ElementType::bf16, DataType_BF16);

SAME_FIELD(Extension, kind, Extension_Base, type);
SAME_FIELD(MetadataRequest, metadata, Metadata_Extension, metadata);
SAME_FIELD(Metadata, version, Metadata, api_version);
SAME_FIELD(Metadata, traits, Metadata, traits);
SAME_FIELD(Metadata, state_type, Metadata, state_type_id);
SAME_FIELD(Version, major, Api_Version, major_version);
SAME_FIELD(Version, minor, Api_Version, minor_version);
SAME_FIELD(Buffer, type, Buffer, dtype);
SAME_FIELD(Buffer, data, Buffer, data);
SAME_FIELD(Buffer, rank, Buffer, rank);
SAME_FIELD(Buffer, sizes, Buffer, dims);
SAME_FIELD(Buffers, count, Args, size);
SAME_FIELD(Buffers, items, Args, args);
SAME_FIELD(Buffers, count, Rets, size);
SAME_FIELD(Buffers, items, Rets, rets);
SAME_FIELD(String, size, ByteSpan, len);
SAME_FIELD(Scalar, data, Scalar, value);
SAME_FIELD(Array, size, Array, size);
SAME_FIELD(Array, data, Array, data);
SAME_FIELD(Attributes, count, Attrs, size);
SAME_FIELD(Attributes, kinds, Attrs, types);
SAME_FIELD(Attributes, names, Attrs, names);
SAME_FIELD(Attributes, items, Attrs, attrs);
SAME_FIELD(CallFrame, api, CallFrame, api);
SAME_FIELD(CallFrame, context, CallFrame, ctx);
SAME_FIELD(CallFrame, stage, CallFrame, stage);
SAME_FIELD(CallFrame, arguments, CallFrame, args);
SAME_FIELD(CallFrame, results, CallFrame, rets);
SAME_FIELD(CallFrame, attributes, CallFrame, attrs);

SAME_FIELD(Api, create_error, Api, XLA_FFI_Error_Create);
SAME_FIELD(NewError, message, Error_Create_Args, message);
SAME_FIELD(NewError, code, Error_Create_Args, errc);
SAME_SIZE(NewError, Error_Create_Args);
SAME_FIELD(Api, destroy_error, Api, XLA_FFI_Error_Destroy);
SAME_SIZE(OldError, Error_Destroy_Args);
SAME_FIELD(Api, get_stream, Api, XLA_FFI_Stream_Get);
SAME_SIZE(Query<void*>, Stream_Get_Args);
SAME_FIELD(Api, get_device, Api, XLA_FFI_DeviceOrdinal_Get);
SAME_SIZE(Query<std::int32_t>, DeviceOrdinal_Get_Args);
SAME_FIELD(Api, count_threads, Api, XLA_FFI_ThreadPool_NumThreads);
SAME_SIZE(Query<std::int64_t*>, ThreadPool_NumThreads_Args);
SAME_FIELD(Api, schedule, Api, XLA_FFI_ThreadPool_Schedule);
SAME_FIELD(Task, run, ThreadPool_Schedule_Args, task);
SAME_SIZE(Task, ThreadPool_Schedule_Args);
// NOLINTEND(bugprone-macro-parentheses, bugprone-sizeof-expression)

int main() {}
