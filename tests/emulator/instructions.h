// What a compiled kernel calls in the test executable. Every kernel includes this file, so it stays this light.
#pragma once

#include "device/types.h"

#pragma GCC visibility push(default)
namespace chanwise::emulator {

/// A line of a kernel's source.
struct Site {
  const char* file;
  int line;
};

/// As a default argument, the caller's line.
constexpr Site here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) { return {file, line}; }

int thread_index();
int thread_count();
u32 block_index();
u32 block_count();

void sync_block(Site site);
void sync_warp(Site site);
u64 shuffle(u64 value, int source_lane, Site site);

float decode(Float16 value);
Float16 encode(float value);

void read_global(void* value, const void* address, int bytes, int alignment, Site site);
void write_global(void* address, const void* value, int bytes, int alignment, Site site);
void read_shared(void* value, int offset, int bytes, int alignment, Site site);
void write_shared(int offset, const void* value, int bytes, int alignment, Site site);

void start_copy(int offset, const void* source, int bytes, bool present, Site site);
void commit_copies();
void wait_copies(int pending_groups);

void load_matrices(u32* matrices, int count, int offset, bool transpose, Site site);

/// sum (16x8) += a (16 x Depth) * b (Depth x 8). A lane holds Depth / 4 words of `a` and Depth / 8 of `b`. In int8
/// the same words make a product of twice the depth.
template <class T, int Depth, class Sum>
void multiply(Sum* sum, const u32* a, const u32* b, Site site);

/// A warpgroup's product. It reads shared memory both when it starts and at the wait, and writes its sums only then.
struct AsyncProduct {
  struct Operand {
    int offset;
    bool transposed;
    int depth_pitch;  // from one 8x8 matrix to the next
    int side_pitch;   // likewise, or 0 for panels
    bool in_registers;
    u32 words[4];  // the lane's
  };

  void* sums;
  int columns;
  bool is_float16;
  bool is_int8;
  Operand a;
  Operand b;
  int group;
};

void start_product(AsyncProduct product, Site site);
void commit_products();
void wait_products(int pending_groups, Site site);

}  // namespace chanwise::emulator
#pragma GCC visibility pop
