// XLA's custom call for any problem. python/chanwise/jax/_operation.py makes the calls, with these attributes:
//
//   problem      the problem line
//   slots        the operand that each buffer is: the arguments', then the results'. A last one of -1 is the workspace
//   allow_split  as in Options
#include <xla/ffi/api/ffi.h>

#include <new>
#include <span>
#include <string>
#include <string_view>

#include "chanwise/plan.h"
#include "core/view.h"
#include "plan/lru_cache.h"
#include "python/module.h"
#include "python/options.h"
#include "runtime/gpu/tools.h"
#include "runtime/launch.h"
#include "xla/threads.h"

namespace chanwise::jax {
namespace {

namespace ffi = xla::ffi;

using Slots = ffi::Span<const std::int32_t>;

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

// What XLA passes on every platform.
struct Call {
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  std::string_view line;
  Slots slots;
  bool allow_split;

  [[nodiscard]] std::span<std::byte> workspace() const {
    if (results.empty() || slots.size() == 0 || slots.back() != workspace_slot) return {};
    const ffi::AnyBuffer buffer = *results.get<ffi::AnyBuffer>(results.size() - 1).value();
    return {static_cast<std::byte*>(buffer.untyped_data()), buffer.size_bytes()};
  }

  [[nodiscard]] Operands operands(const Parsed& wanted) const {
    if (slots.size() != arguments.size() + results.size()) throw InvalidArgument("each buffer needs one slot");
    Operands addresses{};
    for (std::size_t index = 0; index < slots.size(); ++index) {
      if (slots[index] == workspace_slot) continue;
      const ffi::AnyBuffer buffer = index < arguments.size()
                                        ? arguments.get<ffi::AnyBuffer>(index).value()
                                        : *results.get<ffi::AnyBuffer>(index - arguments.size()).value();
      const auto slot = static_cast<std::size_t>(slots[index]);
      if (slot >= addresses.size() || buffer.size_bytes() != wanted.bytes[slot]) {
        throw InvalidArgument("buffer " + std::to_string(index) + " does not have the size of its operand");
      }
      addresses[slot] = buffer.untyped_data();
    }
    return addresses;
  }

  /// Calls `action(plan, operands)`, and turns whatever is thrown into an error for XLA.
  [[nodiscard]] ffi::Error with_plan(Device device, auto action) const {
    const auto failure = [&](ffi::ErrorCode code, const char* cause) {
      return ffi::Error(code, "chanwise: " + std::string(cause) + " [" + std::string(line) + "]");
    };
    try {
      const auto wanted = parsed(line);
      action(Plan(wanted->problem, device, python::options_with(allow_split)), operands(*wanted));
      return ffi::Error::Success();
    } catch (const InvalidArgument& error) {
      return failure(ffi::ErrorCode::kInvalidArgument, error.what());
    } catch (const std::bad_alloc&) {
      return failure(ffi::ErrorCode::kResourceExhausted, "no memory is left for the workspace");
    } catch (const OutOfDeviceMemory& error) {
      return failure(ffi::ErrorCode::kResourceExhausted, error.what());
    } catch (const std::exception& error) {
      return failure(ffi::ErrorCode::kInternal, error.what());
    }
  }
};

// The binding of a handler that takes the fields of a Call, and then its contexts.
template <ffi::ExecutionStage stage = ffi::ExecutionStage::kExecute>
auto call_binding() {
  return ffi::Ffi::Bind<stage>()
      .RemainingArgs()
      .RemainingRets()
      .template Attr<std::string_view>("problem")
      .template Attr<Slots>("slots")
      .template Attr<bool>("allow_split");
}

ffi::Error run_on_cpu(ffi::RemainingArgs arguments, ffi::RemainingRets results, std::string_view line, Slots slots,
                      bool allow_split, ffi::ThreadPool pool) {
  const Call call{arguments, results, line, slots, allow_split};
  return call.with_plan(Device::cpu(), [&](const Plan& plan, const Operands& operands) {
    std::vector<std::byte> workspace(plan.workspace_bytes());
    XlaThreads threads(pool);
    plan.run(operands, workspace.data(), threads);
  });
}

// Loading a kernel can wait for a card, and a card in a collective waits for the others. So kernels are loaded in the
// stage that XLA has for it, before any of the program runs.
template <Device::Kind Kind>
ffi::Error load_on_gpu(ffi::RemainingArgs arguments, ffi::RemainingRets results, std::string_view line, Slots slots,
                       bool allow_split, std::int32_t gpu) {
  const Call call{arguments, results, line, slots, allow_split};
  return call.with_plan({Kind, gpu}, [](const Plan& /*plan*/, const Operands& /*operands*/) {});
}

// The workspace is a result, which XLA keeps apart from the work of its other streams. It was sized when the program
// was lowered, so a plan may need more: on another card, or after tuning. That comes from the driver.
template <Device::Kind Kind>
ffi::Error run_on_gpu(ffi::RemainingArgs arguments, ffi::RemainingRets results, std::string_view line, Slots slots,
                      bool allow_split, std::int32_t gpu, void* stream) {
  const Call call{arguments, results, line, slots, allow_split};
  return call.with_plan({Kind, gpu}, [&](const Plan& plan, const Operands& operands) {
    if (plan.workspace_bytes() <= call.workspace().size()) return plan.run(operands, call.workspace().data(), stream);
    const gpu::Memory workspace({Kind, gpu}, plan.workspace_bytes(), stream);
    plan.run(operands, workspace.data(), stream);
  });
}

XLA_FFI_DEFINE_HANDLER(cpu_execute, run_on_cpu, call_binding().Ctx<ffi::ThreadPool>());

nanobind::capsule capsule(XLA_FFI_Handler* handler) { return nanobind::capsule(reinterpret_cast<void*>(handler)); }

template <Device::Kind Kind>
nanobind::dict gpu_stages() {
  XLA_FFI_DEFINE_HANDLER(initialize, load_on_gpu<Kind>,
                         call_binding<ffi::ExecutionStage::kInitialize>().Ctx<ffi::DeviceOrdinal>());
  XLA_FFI_DEFINE_HANDLER(execute, run_on_gpu<Kind>,
                         call_binding().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::PlatformStream<void*>>());
  nanobind::dict stages;
  stages["initialize"] = capsule(initialize);
  stages["execute"] = capsule(execute);
  return stages;
}

}  // namespace
}  // namespace chanwise::jax

namespace chanwise::python {

void bind_jax(nb::module_& module) {
  module.def("xla_handlers", [] {
    nb::typed<nb::dict, nb::str, nb::any> handlers;
    handlers["cpu"] = jax::capsule(jax::cpu_execute);
    handlers["CUDA"] = jax::gpu_stages<Device::Kind::cuda>();
    handlers["ROCM"] = jax::gpu_stages<Device::Kind::hip>();
    return handlers;
  });
}

}  // namespace chanwise::python
