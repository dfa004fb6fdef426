// From a DLPack array to a View and an address.
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>

#include <string>
#include <utility>

#include "chanwise/error.h"
#include "core/line.h"
#include "core/overlap.h"
#include "core/view.h"
#include "python/module.h"
#include "runtime/gpu/tools.h"

namespace chanwise::python {
namespace {

using Borrowed = nb::ndarray<nb::ro>;

struct Array {
  Borrowed memory;  // keeps the elements alive
  View view;
  GpuIndex gpu;
};

Borrowed borrow(const std::string& name, nb::handle source, bool written) {
  if (written) {
    if (nb::ndarray<> memory; nb::try_cast(source, memory, false)) return Borrowed(memory);
  }
  Borrowed memory;
  if (!nb::try_cast(source, memory, false)) {
    throw InvalidArgument(name + " cannot be shared through DLPack as an array of numbers");
  }
  if (written) throw InvalidArgument(name + " is read-only");
  return memory;
}

DType dtype_of(const std::string& name, nb::dlpack::dtype dtype) {
  using enum nb::dlpack::dtype_code;
  const auto code = static_cast<nb::dlpack::dtype_code>(dtype.code);
  const std::string kind = code == Float    ? "float"
                           : code == Bfloat ? "bfloat"
                           : code == Int    ? "int"
                           : code == UInt   ? "uint"
                                            : "";
  const auto* const found = std::ranges::find(dtype_names, kind + std::to_string(dtype.bits));
  if (found != dtype_names.end() && dtype.lanes == 1) return static_cast<DType>(found - dtype_names.begin());
  throw InvalidArgument(name + " must have dtype float16, bfloat16, float32 or float64, or hold integers");
}

GpuIndex gpu_of(const std::string& name, const Borrowed& memory) {
  switch (memory.device_type()) {
    case nb::device::cpu::value:
    case nb::device::cuda_host::value:
    case nb::device::rocm_host::value:
      return std::nullopt;
    case nb::device::cuda::value:
      claim_platform(Device::Kind::cuda);
      return memory.device_id();
    case nb::device::cuda_managed::value:  // whose index DLPack sets to 0
      claim_platform(Device::Kind::cuda);
      return memory.size() > 0 ? gpu::device_holding(Device::Kind::cuda, memory.data()).index : memory.device_id();
    case nb::device::rocm::value:
      claim_platform(Device::Kind::hip);
      return memory.device_id();
    default:
      throw InvalidArgument(name + " must be on the CPU or on a CUDA or ROCm device");
  }
}

// CuPy divides a negative stride in bytes by the element size as if it were unsigned. Multiplying back wraps around to
// the true number of bytes, and changes no stride that was right.
std::int64_t signed_stride(std::int64_t stride, int element_bytes) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(stride) * element_bytes) / element_bytes;
}

Array array_of(const std::string& name, nb::handle source, bool written, bool bfloat16_bits) {
  Borrowed memory = borrow(name, source, written);
  if (memory.ndim() > Dims::capacity) throw InvalidArgument(name + " has too many axes");
  View view{.dtype = bfloat16_bits ? DType::bfloat16 : dtype_of(name, memory.dtype()),
            .alignment = alignment_of(memory.data())};
  for (std::size_t axis = 0; axis < memory.ndim(); ++axis) {
    view.sizes.push_back(memory.shape_ptr()[axis]);
    view.strides.push_back(signed_stride(memory.stride(axis), size_of(view.dtype)));
  }
  const GpuIndex gpu = gpu_of(name, memory);
  return {.memory = std::move(memory), .view = view, .gpu = gpu};
}

}  // namespace

void bind_arrays(nb::module_& module) {
  nb::enum_<DType> dtypes(module, "DType");
  for (int index = 0; const std::string_view name : dtype_names)
    dtypes.value(std::string(name).c_str(), static_cast<DType>(index++));

  nb::class_<View>(module, "View")
      .def(
          "__init__",
          [](View* self, DType dtype, const Integers& shape, const Integers& strides, int alignment) {
            new (self) View{dtype, Dims(shape), Dims(strides), alignment};
          },
          "dtype"_a, "shape"_a, "strides"_a, "alignment"_a = max_alignment)
      .def_static(
          "dense",
          [](DType dtype, const Integers& shape, bool channels_last) {
            return View::dense(dtype, Dims(shape), channels_last ? Layout::channels_last : Layout::channels_first);
          },
          "dtype"_a, "shape"_a, "channels_last"_a = false)
      .def_ro("dtype", &View::dtype)
      .def_prop_ro("has_channels_last", [](const View& view) { return layout_like(view) == Layout::channels_last; })
      .def_prop_ro("itemsize", [](const View& view) { return size_of(view.dtype); })
      .def_prop_ro("shape", [](const View& view) { return tuple_of(view.sizes); })
      .def_prop_ro("strides", [](const View& view) { return tuple_of(view.strides); })
      .def_ro("alignment", &View::alignment)
      .def("lies_like", [](const View& a, const View& b) { return a.sizes == b.sizes && lie_alike(a, b); })
      .def("with_axis", with_axis)
      .def("split_axis", [](const View& view, std::size_t axis,
                            const Integers& sizes) { return split_axis(view, axis, Dims(sizes)); })
      .def("transposed", [](const View& view, const Integers& axes) { return rearranged(view, Dims(axes)); });

  nb::class_<Array>(module, "Array")
      .def_ro("view", &Array::view)
      .def_ro("gpu", &Array::gpu)
      .def_prop_ro("address", [](const Array& array) { return address_of(array.memory.data()); })
      .def("overlaps",
           [](const Array& a, const Array& b) { return overlap(a.view, a.memory.data(), b.view, b.memory.data()); });

  module.def("borrow", array_of, "name"_a, "source"_a, "written"_a, "bfloat16_bits"_a = false);
}

}  // namespace chanwise::python
