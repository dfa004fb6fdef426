// Enough of the CUDA runtime for the command line, and to serve arrays whose library lends no stream.
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include "module.h"
#include "runtime/cards.h"
#include "runtime/cuda/compiler.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/runtime.h"
#include "runtime/cuda/tools.h"

namespace chanwise::python {
namespace {

// Every transfer first waits for all work on the card.
void synchronize(int gpu) {
  char byte = 0;
  cuda::Memory(gpu, 1).upload(&byte);
}

}  // namespace

void bind_cuda(nb::module_& module) {
  nb::class_<Gpu>(module, "Gpu")
      .def_ro("name", &Gpu::name)
      .def_ro("architecture", &Gpu::architecture)
      .def_ro("multiprocessors", &Gpu::multiprocessors)
      .def_ro("cycles_per_us", &Gpu::cycles_per_us);

  nb::class_<cuda::Memory>(module, "GpuMemory")
      .def(nb::init<int, std::size_t>(), WithoutGil())
      .def_prop_ro("address", [](const cuda::Memory& memory) { return address_of(memory.data()); })
      .def(
          "upload", [](cuda::Memory& memory, Address host) { memory.upload(pointer_at(host)); }, WithoutGil())
      .def(
          "download", [](const cuda::Memory& memory, Address host) { memory.download(pointer_at(host)); },
          WithoutGil());

  module.def("add_nvrtc_folder", [](const nb::bytes& folder) { cuda::add_nvrtc_folder(folder.c_str()); });
  module.def("find_nvrtc", [](int architecture) {
    const cuda::Nvrtc& nvrtc = cuda::nvrtc_for(architecture);
    return std::pair(nvrtc.version(), nvrtc.path());
  });
  module.def("cache_folder", [] { return cache_folder().empty() ? std::nullopt : std::optional(cache_folder()); });
  module.def("driver_major_version", cuda::driver_major_version);
  module.def("known_cards", [] { return std::vector(known_cards().begin(), known_cards().end()); });
  module.def("gpu_count", cuda::device_count, WithoutGil());
  module.def("describe_gpu", cuda::describe, nb::rv_policy::copy);
  module.def("synchronize", synchronize, WithoutGil());
  module.def("copy_async", [](Address to, Address from, std::size_t bytes, Address stream) {
    cuda::copy_async(pointer_at(to), pointer_at(from), bytes, pointer_at(stream));
  });
  module.def(
      "time_us",
      [](int gpu, int calls, const std::function<void(int, Address)>& enqueue) {
        return cuda::time_us(gpu, calls, [&](int call, void* stream) { enqueue(call, address_of(stream)); });
      },
      WithoutGil());
}

}  // namespace chanwise::python
