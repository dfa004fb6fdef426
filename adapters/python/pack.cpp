// The parameter pack, in the form of a plan so that each array library can run it as one.
#include "chanwise/pack.h"

#include <span>

#include "python/module.h"

namespace chanwise::python {
namespace {

struct PackPlan {
  Pack pack;
  Device device;
  bool splits;

  /// The buffer's address comes first.
  void run(const std::vector<Address>& addresses, Address workspace, Address stream) const {
    std::vector<void*> pointers(addresses.size());
    std::ranges::transform(addresses, pointers.begin(), pointer_at);
    void* const buffer = pointers.at(0);
    const auto tensors = std::span(pointers).subspan(1);
    if (splits) return pack.split(buffer, tensors, device, pointer_at(workspace), pointer_at(stream));
    pack.concat(tensors, buffer, device, pointer_at(workspace), pointer_at(stream));
  }
};

}  // namespace

void bind_pack(nb::module_& module) {
  nb::class_<PackPlan>(module, "PackPlan")
      .def(
          "__init__",
          [](PackPlan* self, int element_bytes, const Integers& counts, const std::optional<Integers>& offsets,
             GpuIndex gpu, bool splits) {
            new (self) PackPlan{Pack(element_bytes, counts, offsets ? *offsets : pack_offsets(element_bytes, counts)),
                                device_of(gpu), splits};
          },
          "element_bytes"_a, "counts"_a, "offsets"_a.none(), "gpu"_a.none(), "splits"_a)
      .def_prop_ro("size", [](const PackPlan& plan) { return plan.pack.size(); })
      .def_prop_ro("workspace_bytes", [](const PackPlan& plan) { return plan.pack.workspace_bytes(); })
      .def("run", &PackPlan::run, WithoutGil());

  module.def("pack_offsets", [](int element_bytes, const Integers& counts, std::int64_t alignment) {
    return pack_offsets(element_bytes, counts, alignment);
  });
}

}  // namespace chanwise::python
