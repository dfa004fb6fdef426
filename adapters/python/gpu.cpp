// Enough of the GPU runtime for the command line, and for arrays other than PyTorch's and CuPy's.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "python/module.h"
#include "runtime/cards.h"
#include "runtime/cuda/driver.h"
#include "runtime/gpu/compiler.h"
#include "runtime/gpu/runtime.h"
#include "runtime/gpu/tools.h"
#include "runtime/hip/driver.h"
#include "runtime/library_search.h"

namespace chanwise::python {

void bind_gpu(nb::module_& module) {
  nb::class_<Gpu>(module, "Gpu")
      .def_ro("name", &Gpu::name)
      .def_ro("architecture", &Gpu::architecture)
      .def_prop_ro("is_amd", &Gpu::is_amd)
      .def_ro("avoids_matrix_cores", &Gpu::avoids_matrix_cores)
      .def_prop_ro("target", &Gpu::target)
      .def_ro("multiprocessors", &Gpu::multiprocessors)
      .def_ro("bytes_per_us", &Gpu::bytes_per_us)
      .def_ro("cycles_per_us", &Gpu::cycles_per_us);

  nb::class_<gpu::Memory>(module, "GpuMemory")
      .def(
          "__init__",
          [](gpu::Memory* self, int gpu, std::size_t bytes, std::optional<Address> stream) {
            new (self) gpu::Memory(device_of(gpu), bytes, stream ? std::optional(pointer_at(*stream)) : std::nullopt);
          },
          "gpu"_a, "size"_a, "stream"_a = nb::none(), WithoutGil())
      .def_prop_ro("address", [](const gpu::Memory& memory) { return address_of(memory.data()); });

  module.def("add_library_folder", [](const nb::bytes& folder) { add_library_folder(folder.c_str()); });
  module.def("find_compiler", [](const Gpu& card) {
    const Rtc& compiler = gpu::compiler_for(card);
    return std::pair(compiler.version(), compiler.path());
  });
  module.def("cache_folder", [] { return cache_folder().empty() ? std::nullopt : std::optional(cache_folder()); });
  module.def("use_hip", [] { claim_platform(Device::Kind::hip); });
  module.def("uses_hip", [] { return gpu_platform() == Device::Kind::hip; }, WithoutGil());
  module.def("driver_major_version",
             [](bool of_hip) { return of_hip ? hip::driver_major_version() : cuda::driver_major_version(); });
  module.def("known_cards", [] { return std::vector(known_cards().begin(), known_cards().end()); });
  module.def("gpu_count", [] { return gpu::device_count(gpu_platform()); }, WithoutGil());
  module.def("describe_gpu", [](int gpu) { return gpu::describe(device_of(gpu)); }, WithoutGil());
  module.def("own_stream", [](int gpu) { return address_of(gpu::own_stream(device_of(gpu))); });
  module.def("wait_for_own_stream", [](int gpu) { gpu::wait_for_own_stream(device_of(gpu)); }, WithoutGil());
  module.def("copy_async", [](Address to, Address from, std::size_t bytes, Address stream) {
    gpu::copy_async(gpu_platform(), pointer_at(to), pointer_at(from), bytes, pointer_at(stream));
  });
  module.def(
      "time_us",
      [](int gpu, int calls, const std::function<void(int, Address)>& enqueue) {
        return gpu::time_us(device_of(gpu), calls, [&](int call, void* stream) { enqueue(call, address_of(stream)); });
      },
      WithoutGil());
}

}  // namespace chanwise::python
