// Times work on the card by replaying it from a graph.
#include <algorithm>
#include <array>
#include <memory>
#include <type_traits>

#include "chanwise/error.h"
#include "runtime/gpu/platforms.h"
#include "runtime/gpu/tools.h"

namespace chanwise::gpu {
namespace {

constexpr std::size_t replays = 7;

template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

template <class Handle, class Destroy>
Owned<Handle> own(Handle handle, const Destroy& destroy) {
  return {handle, [&destroy](Handle owned) { destroy.ignoring_failure(owned); }};
}

/// Calls `create(&handle, arguments...)`, and later `destroy(handle)`.
template <class Handle, class Destroy, class Create, class... Arguments>
Owned<Handle> make(const Destroy& destroy, const Create& create, Arguments... arguments) {
  Handle handle = nullptr;
  create(&handle, arguments...);
  return own(handle, destroy);
}

template <class Platform>
auto capture(typename Platform::Stream stream, int calls, const std::function<void(int, void*)>& enqueue) {
  const auto& driver = Platform::driver();
  typename Platform::Graph graph = nullptr;
  driver.begin_capture(stream, Platform::thread_local_capture);
  try {
    for (int call = 0; call < calls; ++call) enqueue(call, stream);
  } catch (...) {
    // An open capture would forbid this thread to allocate or synchronise ever after.
    driver.end_capture.ignoring_failure(stream, &graph);
    if (graph != nullptr) driver.destroy_graph.ignoring_failure(graph);
    throw;
  }
  driver.end_capture(stream, &graph);
  return own(graph, driver.destroy_graph);
}

template <class Platform>
double replay_us(int calls, const std::function<void(int, void*)>& enqueue) {
  using Event = typename Platform::Event;
  const auto& driver = Platform::driver();
  const auto stream =
      make<typename Platform::Stream>(driver.destroy_stream, driver.create_stream, Platform::non_blocking_stream);
  const auto graph = capture<Platform>(stream.get(), calls, enqueue);
  const auto instance =
      make<typename Platform::GraphInstance>(driver.destroy_graph_instance, driver.instantiate_graph, graph.get(), 0);
  std::array<Owned<Event>, replays + 1> ends;
  for (auto& end : ends) end = make<Event>(driver.destroy_event, driver.create_event, Platform::default_event);

  // Queued back to back, so that the card does not wait for the host. The first replay only warms up.
  for (const auto& end : ends) {
    driver.launch_graph(instance.get(), stream.get());
    driver.record_event(end.get(), stream.get());
  }
  driver.wait_for_stream(stream.get());

  std::array<float, replays> milliseconds{};
  for (std::size_t i = 0; i < replays; ++i) driver.get_elapsed_ms(&milliseconds[i], ends[i].get(), ends[i + 1].get());
  std::ranges::sort(milliseconds);
  return 1e3 * milliseconds[replays / 2] / calls;
}

}  // namespace

double time_us(Device device, int calls, const std::function<void(int call, void* stream)>& enqueue) {
  if (calls < 1) throw InvalidArgument("calls must be at least 1");
  wait_for_own_stream(device);  // which may still be writing the inputs
  return on_card(device, [&]<class Platform>(Platform) { return replay_us<Platform>(calls, enqueue); });
}

}  // namespace chanwise::gpu
