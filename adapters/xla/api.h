// The part of XLA's C interface for custom calls that chanwise uses. XLA refuses a handler that was built for a newer
// version than its own, so these declarations are those of JAX 0.9, whichever Python or jaxlib is at hand when
// building. tests/python/declarations/xla.cpp holds them against XLA's own header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace chanwise::xla {

inline constexpr int major_version = 0, minor_version = 2;

using Context = struct OpaqueContext*;
using Error = struct OpaqueError*;  // null for success

enum class Code { ok = 0, invalid_argument = 3, resource_exhausted = 8, internal = 13 };
enum class Stage { execute = 3 };
enum class AttributeKind { array = 1, scalar = 3, string = 4 };
enum class ElementType { boolean = 1, s8, s16, s32, s64, u8, u16, u32, u64, f16, f32, f64, bf16 = 16 };

struct Extension {
  static constexpr int asks_for_metadata = 1;

  std::size_t struct_size;
  int kind;
  Extension* next;
};

/// How most structs begin. `struct_size` reaches to the end of the last field, without the padding after it.
struct Header {
  std::size_t struct_size;
  Extension* extension = nullptr;
};

struct Version {
  Header header;
  int major;
  int minor;
};

struct Metadata {
  std::size_t struct_size;
  Version version;
  std::uint32_t traits;
  std::int64_t state_type;
};

struct MetadataRequest {
  Extension extension;
  Metadata* metadata;
};

struct Buffer {
  Header header;
  ElementType type;
  void* data;
  std::int64_t rank;
  std::int64_t* sizes;
};

struct Buffers {
  Header header;
  std::int64_t count;
  int* kinds;  // there is only one
  Buffer** items;
};

struct String {
  static constexpr auto kind = AttributeKind::string;
  const char* data;
  std::size_t size;
};

struct Scalar {
  static constexpr auto kind = AttributeKind::scalar;
  ElementType type;
  void* data;
};

struct Array {
  static constexpr auto kind = AttributeKind::array;
  ElementType type;
  std::size_t size;
  void* data;
};

struct Attributes {
  Header header;
  std::int64_t count;
  AttributeKind* kinds;
  String** names;
  void** items;
};

// The arguments of the functions in `Api`.

struct NewError {
  Header header{offsetof(NewError, code) + sizeof code};
  const char* message;
  Code code;
};

struct OldError {
  Header header{sizeof(OldError)};
  Error error;
};

template <class Value>
struct Query {
  Header header{offsetof(Query, value) + sizeof value};
  Context context;
  Value value;
};

struct Task {
  Header header{sizeof(Task)};
  Context context;
  void (*run)(void* data);
  void* data;
};

struct Api {
  Header header;
  Version version;
  const void* internal;
  Error (*create_error)(NewError*);
  const void* get_message;
  void (*destroy_error)(OldError*);
  const void* register_handler;
  Error (*get_stream)(Query<void*>*);
  const void* state_and_memory[6];
  Error (*schedule)(Task*);
  Error (*count_threads)(Query<std::int64_t*>*);
  const void* futures_and_run[4];
  Error (*get_device)(Query<std::int32_t>*);
};

struct CallFrame {
  Header header;
  const Api* api;
  Context context;
  Stage stage;
  Buffers arguments;
  Buffers results;
  Attributes attributes;

  /// Whether a function of `api` succeeded. It frees the error.
  bool succeeded(Error error) const {
    if (error == nullptr) return true;
    OldError old{.error = error};
    api->destroy_error(&old);
    return false;
  }
};

using Handler = Error(CallFrame*);

}  // namespace chanwise::xla
