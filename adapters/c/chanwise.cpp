// The C interface: the entrance of plan.h, with statuses in place of exceptions.
#include "chanwise/chanwise.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <new>
#include <string>

#include "chanwise/pack.h"
#include "chanwise/plan.h"

using namespace chanwise;

struct chanwise_problem {
  Problem problem;
  std::vector<OperandInfo> operands = describe_operands(problem);
  std::string line = to_string(problem);
};

struct chanwise_plan {
  Plan plan;
  std::vector<OperandInfo> operands;
  std::string algorithm{plan.algorithm()};
};

struct chanwise_pack {
  Pack pack;
  std::size_t tensors;
};

namespace {

static_assert(CHANWISE_UINT64 == static_cast<int>(DType::uint64) &&
              CHANWISE_HIP == static_cast<int>(Device::Kind::hip));

thread_local std::array<char, 4096> last_error{};  // of a fixed size, so that keeping a message cannot fail

chanwise_status failure(chanwise_status status, const char* message) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

chanwise_status guarded(auto action) try {
  action();
  return CHANWISE_OK;
} catch (const InvalidArgument& error) {
  return failure(CHANWISE_INVALID_ARGUMENT, error.what());
} catch (const OutOfDeviceMemory& error) {
  return failure(CHANWISE_OUT_OF_MEMORY, error.what());
} catch (const DeviceError& error) {
  return failure(CHANWISE_DEVICE_ERROR, error.what());
} catch (const std::bad_alloc&) {
  return failure(CHANWISE_OUT_OF_MEMORY, "the host is out of memory");
} catch (const std::exception& error) {
  return failure(CHANWISE_INTERNAL_ERROR, error.what());
} catch (...) {
  return failure(CHANWISE_INTERNAL_ERROR, "an unknown exception");
}

template <class Value>
Value* given(Value* pointer, const char* name) {
  if (pointer == nullptr) throw InvalidArgument(std::string(name) + " is null");
  return pointer;
}

template <class Value>
std::span<Value> list_of(Value* values, std::size_t count, const char* name) {
  return {count > 0 ? given(values, name) : values, count};
}

template <class Object>
chanwise_status create(Object** object, auto make) {
  return guarded([&] {
    *given(object, "the place for the result") = nullptr;
    *object = new Object(make());
  });
}

Device device_of(chanwise_device device) {
  if (device.kind < CHANWISE_CPU || device.kind > CHANWISE_HIP) throw InvalidArgument("the device's kind is unknown");
  return {static_cast<Device::Kind>(device.kind), device.index};
}

NamedView view_of(const chanwise_view& view) {
  const std::string name = given(view.name, "a view's name");
  if (view.dtype < CHANWISE_FLOAT16 || view.dtype > CHANWISE_UINT64)
    throw InvalidArgument(name + " has no known dtype");
  if (view.rank < 0 || view.rank > static_cast<int>(Dims::capacity))
    throw InvalidArgument(name + " must have 1 to 8 axes");
  View own = View::dense(static_cast<DType>(view.dtype), Dims(list_of(view.sizes, view.rank, "a view's sizes")));
  if (view.strides != nullptr) own.strides = Dims(std::span(view.strides, view.rank));
  if (view.alignment != 0) own.alignment = view.alignment;
  return {view.name, own};
}

std::size_t slot_of(const std::vector<OperandInfo>& operands, const char* name) {
  const auto found = std::ranges::find(operands, given(name, "an operand's name"), &OperandInfo::name);
  if (found == operands.end() || !found->view) throw InvalidArgument(std::string("the problem has no operand ") + name);
  return found - operands.begin();
}

Operands addresses_of(const chanwise_plan* plan, const chanwise_buffer* buffers, std::size_t count) {
  Operands addresses{};
  for (const auto& [name, data] : list_of(buffers, count, "buffers")) {
    void*& address = addresses[slot_of(plan->operands, name)];
    if (address != nullptr) throw InvalidArgument(std::string(name) + " is given twice");
    address = const_cast<void*>(data);
  }
  return addresses;
}

}  // namespace

int chanwise_version() { return CHANWISE_VERSION; }
const char* chanwise_last_error() { return last_error.data(); }

chanwise_status chanwise_problem_create(const char* call, const chanwise_view* views, size_t count,
                                        chanwise_problem** problem) {
  return create(problem, [&] {
    std::vector<NamedView> named;
    for (const chanwise_view& view : list_of(views, count, "views")) named.push_back(view_of(view));
    return chanwise_problem{make_problem(given(call, "call"), named)};
  });
}

void chanwise_problem_destroy(chanwise_problem* problem) { delete problem; }

chanwise_status chanwise_problem_view(const chanwise_problem* problem, const char* name, chanwise_view* view) {
  return guarded([&] {
    const std::vector<OperandInfo>& operands = given(problem, "problem")->operands;
    const OperandInfo& operand = operands[slot_of(operands, name)];
    if (const auto& own = operand.view) {
      *given(view, "view") = {operand.name.data(),  // NOLINT(bugprone-suspicious-stringview-data-usage): a literal
                              static_cast<int32_t>(own->dtype),
                              static_cast<int32_t>(own->sizes.size()),
                              own->sizes.begin(),
                              own->strides.begin(),
                              own->alignment};
    }
  });
}

const char* chanwise_problem_line(const chanwise_problem* problem) {
  return problem != nullptr ? problem->line.c_str() : "";
}

chanwise_status chanwise_plan_create(const chanwise_problem* problem, chanwise_device device,
                                     const chanwise_options* options, chanwise_plan** plan) {
  return create(plan, [&] {
    const auto [algorithm, workspace_limit, flags] = options != nullptr ? *options : chanwise_options{};
    if (flags > (CHANWISE_ALLOW_SPLIT | CHANWISE_BATCH_INVARIANT)) throw InvalidArgument("a flag is unknown");
    const Options own{.algorithm = algorithm != nullptr ? algorithm : "",
                      .workspace_limit = workspace_limit != nullptr ? *workspace_limit : Options{}.workspace_limit,
                      .batch_invariant = (flags & CHANWISE_BATCH_INVARIANT) != 0,
                      .allow_split = (flags & CHANWISE_ALLOW_SPLIT) != 0};
    return chanwise_plan{Plan(given(problem, "problem")->problem, device_of(device), own), problem->operands};
  });
}

void chanwise_plan_destroy(chanwise_plan* plan) { delete plan; }

const char* chanwise_plan_algorithm(const chanwise_plan* plan) {
  return plan != nullptr ? plan->algorithm.c_str() : "";
}
size_t chanwise_plan_workspace_bytes(const chanwise_plan* plan) {
  return plan != nullptr ? plan->plan.workspace_bytes() : 0;
}

chanwise_status chanwise_plan_run(const chanwise_plan* plan, const chanwise_buffer* buffers, size_t count,
                                  void* workspace, void* stream) {
  return guarded([&] { given(plan, "plan")->plan.run(addresses_of(plan, buffers, count), workspace, stream); });
}

chanwise_status chanwise_pack_create(int element_bytes, const int64_t* counts, const int64_t* offsets, size_t tensors,
                                     chanwise_pack** pack) {
  return create(pack, [&] {
    const auto sizes = list_of(counts, tensors, "counts");
    auto ranges = offsets != nullptr ? std::vector(offsets, offsets + 2 * tensors) : pack_offsets(element_bytes, sizes);
    return chanwise_pack{Pack(element_bytes, sizes, std::move(ranges)), tensors};
  });
}

void chanwise_pack_destroy(chanwise_pack* pack) { delete pack; }

int64_t chanwise_pack_size(const chanwise_pack* pack) { return pack != nullptr ? pack->pack.size() : 0; }
size_t chanwise_pack_workspace_bytes(const chanwise_pack* pack) {
  return pack != nullptr ? pack->pack.workspace_bytes() : 0;
}

chanwise_status chanwise_pack_concat(const chanwise_pack* pack, const void* const* tensors, void* buffer,
                                     chanwise_device device, void* workspace, void* stream) {
  return guarded([&] {
    given(pack, "pack")
        ->pack.concat(list_of(tensors, pack->tensors, "tensors"), buffer, device_of(device), workspace, stream);
  });
}

chanwise_status chanwise_pack_split(const chanwise_pack* pack, const void* buffer, void* const* tensors,
                                    chanwise_device device, void* workspace, void* stream) {
  return guarded([&] {
    given(pack, "pack")
        ->pack.split(buffer, list_of(tensors, pack->tensors, "tensors"), device_of(device), workspace, stream);
  });
}
