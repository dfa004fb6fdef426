#include "python/module.h"

// nanobind turns InvalidArgument into ValueError and DeviceError into RuntimeError, by their standard base classes.
NB_MODULE(_core, module) {
  using namespace chanwise::python;
  bind_arrays(module);
  bind_activations(module);
  bind_gpu(module);
  bind_pack(module);
  bind_plan(module);
  bind_checker(module);
  bind_tune(module);
  bind_interrupt(module);
  bind_snapshot(module);
  bind_torch(module);
  bind_tensorflow(module);
  bind_jax(module);
}
