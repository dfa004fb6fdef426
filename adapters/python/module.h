// The parts of chanwise._core, which only the package itself imports. The build generates its stub from them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "chanwise/plan.h"
#include "python/platform.h"

// It is one class in Python, whichever operator it holds.
NB_MAKE_OPAQUE(chanwise::Problem)

namespace chanwise::python {

namespace nb = nanobind;
using namespace nb::literals;

void bind_arrays(nb::module_& module);
void bind_activations(nb::module_& module);
void bind_pack(nb::module_& module);
void bind_plan(nb::module_& module);
void bind_checker(nb::module_& module);
void bind_tune(nb::module_& module);
void bind_interrupt(nb::module_& module);
void bind_snapshot(nb::module_& module);
void bind_gpu(nb::module_& module);
void bind_torch(nb::module_& module);
void bind_tensorflow(nb::module_& module);
void bind_torch_eager(nb::module_& module);
void bind_jax(nb::module_& module);

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// Python holds pointers and streams as integers.
using Address = std::uintptr_t;
inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }
inline void* pointer_at(Address address) { return reinterpret_cast<void*>(address); }

/// Python names a device by the index of a GPU, or by None for the CPU.
using GpuIndex = std::optional<int>;
inline Device device_of(GpuIndex gpu) { return gpu ? Device{gpu_platform(), *gpu} : Device::cpu(); }

using Integers = std::vector<std::int64_t>;
using Shape = nb::typed<nb::tuple, int, nb::ellipsis>;
inline Shape tuple_of(const Dims& values) { return Shape(nb::tuple(nb::cast(Integers(values.begin(), values.end())))); }

}  // namespace chanwise::python
