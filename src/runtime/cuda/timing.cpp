// Times work on the card by replaying it from a CUDA graph.
#include <algorithm>
#include <array>
#include <memory>
#include <type_traits>

#include "chanwise/error.h"
#include "runtime/cuda/context.h"
#include "runtime/cuda/tools.h"

namespace chanwise::cuda {
namespace {

constexpr std::size_t replays = 7;

template <class Handle>
struct Destroy {
  const DriverCall<CUresult(Handle)>* call;
  void operator()(Handle handle) const { call->ignoring_failure(handle); }
};

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroy<Handle>>;

/// Calls `create(&handle, arguments...)`, and later `destroy(handle)`.
template <class Handle, class Create, class... Arguments>
Owned<Handle> make(const DriverCall<CUresult(Handle)>& destroy, const Create& create, Arguments... arguments) {
  Handle handle = nullptr;
  create(&handle, arguments...);
  return {handle, {&destroy}};
}

Owned<CUgraph> capture(CUstream stream, int calls, const std::function<void(int, void*)>& enqueue) {
  CUgraph graph = nullptr;
  driver().begin_capture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  try {
    for (int call = 0; call < calls; ++call) enqueue(call, stream);
  } catch (...) {
    // An open capture would forbid this thread to allocate or synchronise ever after.
    driver().end_capture.ignoring_failure(stream, &graph);
    if (graph != nullptr) driver().destroy_graph.ignoring_failure(graph);
    throw;
  }
  driver().end_capture(stream, &graph);
  return {graph, {&driver().destroy_graph}};
}

}  // namespace

double time_us(int device, int calls, const std::function<void(int call, void* stream)>& enqueue) {
  if (calls < 1) throw InvalidArgument("calls must be at least 1");
  const Driver& cuda = driver();
  const ContextScope context(primary_context(device));
  cuda.wait_for_context();  // Other streams may still be writing the inputs.

  const auto stream = make(cuda.destroy_stream, cuda.create_stream, CU_STREAM_NON_BLOCKING);
  const auto graph = capture(stream.get(), calls, enqueue);
  const auto instance = make(cuda.destroy_graph_instance, cuda.instantiate_graph, graph.get(), 0);
  std::array<Owned<CUevent>, replays + 1> ends;
  for (auto& end : ends) end = make(cuda.destroy_event, cuda.create_event, CU_EVENT_DEFAULT);

  // Queued back to back, so that the card does not wait for the host. The first replay only warms up.
  for (const auto& end : ends) {
    cuda.launch_graph(instance.get(), stream.get());
    cuda.record_event(end.get(), stream.get());
  }
  cuda.wait_for_stream(stream.get());

  std::array<float, replays> milliseconds{};
  for (std::size_t i = 0; i < replays; ++i) cuda.get_elapsed_ms(&milliseconds[i], ends[i].get(), ends[i + 1].get());
  std::ranges::sort(milliseconds);
  return 1e3 * milliseconds[replays / 2] / calls;
}

}  // namespace chanwise::cuda
