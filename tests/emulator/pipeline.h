// The instructions of device/pipeline.cuh, as a compiled kernel calls them in the test executable.
#pragma once

#include "device/tensor_map.h"
#include "emulator/instructions.h"

#pragma GCC visibility push(default)
namespace chanwise::emulator {

void sync_warps(int name, int warps, Site site = here());
u32 lanes_where(bool value, Site site = here());
int add_shared(int offset, int value, Site site = here());

u32 transposed_matrix(u32 matrix, Site site = here());
void store_matrices(int offset, const u32* matrices, bool transpose, Site site);

void publish_shared();
void init_barrier(int barrier, int arrivals, Site site = here());
void arrive(int barrier, int count = 1, Site site = here());
void arrive_after_copies(int barrier, Site site = here());
void wait_barrier(int barrier, int phase, Site site = here());

void arrive_expecting(int barrier, int bytes, Site site = here());
void load_box(int offset, const TensorMap& map, const int (&at)[TensorMap::axes], int barrier, Site site = here());
void load_span(int offset, const void* source, int bytes, int barrier, Site site = here());
void store_box(const TensorMap& map, const int (&at)[TensorMap::axes], int offset, Site site = here());
void wait_stores(int pending, Site site);

}  // namespace chanwise::emulator
#pragma GCC visibility pop
