// XLA's custom call for any problem. python/chanwise/jax/_operation.py makes the calls, with these attributes:
//
//   problem      the problem line
//   slots        the operand that each buffer is: the arguments', then the results'. A last one of -1 is the workspace
//   allow_split  as in Options
#include <new>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>

#include "chanwise/plan.h"
#include "core/view.h"
#include "plan/lru_cache.h"
#include "python/module.h"
#include "python/options.h"
#include "runtime/gpu/tools.h"
#include "runtime/launch.h"
#include "xla/api.h"
#include "xla/threads.h"

namespace chanwise::jax {
namespace {

constexpr std::size_t cache_capacity = 4096;  // that of the plan cache

struct Parsed {
  Problem problem;
  std::array<std::size_t, std::tuple_size_v<Operands>> bytes{};  // that the buffer of each operand must have

  explicit Parsed(std::string_view line) : problem(parse_problem(line)) {
    const auto operands = describe_operands(problem);
    for (std::size_t slot = 0; slot < operands.size(); ++slot) {
      const std::optional<View>& view = operands[slot].view;
      if (!view || element_count(view->sizes) == 0) continue;
      const Extent extent = extent_of(*view);
      if (extent.lowest < 0) throw InvalidArgument(std::string(operands[slot].name) + " starts before its buffer");
      bytes.at(slot) = (extent.highest + 1) * size_of(view->dtype);
    }
  }
};

// Plans are not kept here but in the plan cache, which knows when tuning has retired one.
std::shared_ptr<const Parsed> parsed(std::string_view line) {
  static auto* const cache = new LruCache<std::string, std::shared_ptr<const Parsed>>(cache_capacity);
  return cache->get(std::string(line), [&] { return std::make_shared<const Parsed>(line); });
}

std::span<std::byte> memory_of(const xla::Buffer& buffer) {
  using enum xla::ElementType;
  const auto is = [&](auto... types) { return ((buffer.type == types) || ...); };
  std::size_t bytes = is(s64, u64, f64) ? 8 : is(s32, u32, f32) ? 4 : is(s16, u16, f16, bf16) ? 2 : 1;
  for (const std::int64_t size : std::span(buffer.sizes, buffer.rank)) bytes *= size;
  return {static_cast<std::byte*>(buffer.data), bytes};
}

template <class Value>
const Value& attribute(const xla::Attributes& attributes, std::string_view name) {
  for (std::int64_t index = 0; index < attributes.count; ++index) {
    const auto [data, size] = *attributes.names[index];
    if (name == std::string_view(data, size) && attributes.kinds[index] == Value::kind) {
      return *static_cast<const Value*>(attributes.items[index]);
    }
  }
  throw InvalidArgument("the attribute " + std::string(name) + " is missing");
}

// What XLA passes on every platform.
class Call {
 public:
  Call(const xla::CallFrame& frame, std::string_view line) : frame_(frame), wanted_(parsed(line)) {
    const auto& slots = attribute<xla::Array>(frame.attributes, "slots");
    const std::span arguments(frame.arguments.items, frame.arguments.count);
    const std::span results(frame.results.items, frame.results.count);
    if (slots.type != xla::ElementType::s32 || slots.size != arguments.size() + results.size()) {
      throw InvalidArgument("each buffer needs one slot");
    }
    for (std::size_t index = 0; index < slots.size; ++index) {
      const bool is_result = index >= arguments.size();
      const auto memory = memory_of(is_result ? *results[index - arguments.size()] : *arguments[index]);
      const std::int32_t slot = static_cast<const std::int32_t*>(slots.data)[index];
      if (slot == workspace_slot && is_result) {
        workspace = memory;
      } else if (slot >= 0 && slot < std::ssize(operands) && memory.size() == wanted_->bytes[slot]) {
        operands[slot] = memory.data();
      } else {
        throw InvalidArgument("buffer " + std::to_string(index) + " does not have the size of its operand");
      }
    }
  }

  [[nodiscard]] Plan plan(Device device) const {
    const bool allow_split = *static_cast<const bool*>(attribute<xla::Scalar>(frame_.attributes, "allow_split").data);
    return {wanted_->problem, device, python::options_with(allow_split)};
  }

  Operands operands{};
  std::span<std::byte> workspace;

 private:
  const xla::CallFrame& frame_;
  std::shared_ptr<const Parsed> wanted_;
};

template <class Value>
Value ask(const xla::CallFrame& frame, xla::Error (*function)(xla::Query<Value>*)) {
  xla::Query<Value> query{.context = frame.context};
  if (!frame.succeeded(function(&query))) throw std::runtime_error("XLA names no GPU or no stream for this call");
  return query.value;
}

void run_on_cpu(const xla::CallFrame& frame, const Call& call) {
  const Plan plan = call.plan(Device::cpu());
  std::vector<std::byte> workspace(plan.workspace_bytes());
  XlaThreads threads(frame);
  plan.run(call.operands, workspace.data(), threads);
}

// Loading a kernel can wait for a card, and a card in a collective waits for the others. So kernels are loaded in the
// stage that XLA has for it, before any of the program runs.
//
// The workspace is a result, which XLA keeps apart from the work of its other streams. It was sized when the program
// was lowered, so a plan may need more: on another card, or after tuning. That comes from the driver.
template <Device::Kind Kind>
void run_on_gpu(const xla::CallFrame& frame, const Call& call) {
  const Device device{Kind, ask(frame, frame.api->get_device)};
  const Plan plan = call.plan(device);
  if (frame.stage != xla::Stage::execute) return;
  void* const stream = ask(frame, frame.api->get_stream);
  if (plan.workspace_bytes() <= call.workspace.size()) return plan.run(call.operands, call.workspace.data(), stream);
  const gpu::Memory workspace(device, plan.workspace_bytes(), stream);
  plan.run(call.operands, workspace.data(), stream);
}

// Tells XLA our version when it asks, and otherwise calls `Run` and turns whatever is thrown into an error.
template <auto Run>
xla::Error handler(xla::CallFrame* frame) {
  if (auto* const asked = frame->header.extension; asked && asked->kind == xla::Extension::asks_for_metadata) {
    xla::Metadata& metadata = *reinterpret_cast<xla::MetadataRequest*>(asked)->metadata;
    metadata = {metadata.struct_size, {{sizeof(xla::Version)}, xla::major_version, xla::minor_version}};
    return nullptr;
  }
  std::string_view line;
  const auto failure = [&](xla::Code code, const char* cause) {
    const std::string message = "chanwise: " + std::string(cause) + " [" + std::string(line) + "]";
    xla::NewError error{.message = message.c_str(), .code = code};
    return frame->api->create_error(&error);
  };
  try {
    const auto [data, size] = attribute<xla::String>(frame->attributes, "problem");
    line = {data, size};
    Run(*frame, Call(*frame, line));
    return nullptr;
  } catch (const InvalidArgument& error) {
    return failure(xla::Code::invalid_argument, error.what());
  } catch (const std::bad_alloc&) {
    return failure(xla::Code::resource_exhausted, "no memory is left for the workspace");
  } catch (const OutOfDeviceMemory& error) {
    return failure(xla::Code::resource_exhausted, error.what());
  } catch (const std::exception& error) {
    return failure(xla::Code::internal, error.what());
  }
}

nanobind::capsule capsule(xla::Handler* function) { return nanobind::capsule(reinterpret_cast<void*>(function)); }

template <Device::Kind Kind>
nanobind::dict gpu_stages() {
  nanobind::dict stages;
  for (const char* stage : {"initialize", "execute"}) stages[stage] = capsule(handler<run_on_gpu<Kind>>);
  return stages;
}

}  // namespace
}  // namespace chanwise::jax

namespace chanwise::python {

void bind_jax(nb::module_& module) {
  module.def("xla_handlers", [] {
    nb::typed<nb::dict, nb::str, nb::any> handlers;
    handlers["cpu"] = jax::capsule(jax::handler<jax::run_on_cpu>);
    handlers["CUDA"] = jax::gpu_stages<Device::Kind::cuda>();
    handlers["ROCM"] = jax::gpu_stages<Device::Kind::hip>();
    return handlers;
  });
}

}  // namespace chanwise::python
