// The causal problems.
#include "chanwise/causal.h"

#include "module.h"

namespace chanwise::python {

void bind_causal(nb::module_& module) {
  using Optional = std::optional<View>;

  nb::class_<CausalGradients>(module, "CausalGradients").def(nb::init<View, View, Optional, Optional>());
  nb::class_<Causal>(module, "Causal")
      .def(nb::init<View, View, View, Optional, Optional, Optional, Optional, Optional, std::optional<CausalGradients>,
                    Activation>());
  nb::class_<CausalUpdate>(module, "CausalUpdate")
      .def(nb::init<View, View, View, Optional, View, Optional, Optional, Activation>());
}

}  // namespace chanwise::python
