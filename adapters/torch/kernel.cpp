#include "torch/kernel.h"

#include <array>
#include <atomic>
#include <bit>
#include <cmath>
#include <memory>
#include <ranges>

#include "core/view.h"
#include "device/arithmetic.h"
#include "ops/shared/momentum.h"
#include "plan/forecast.h"
#include "plan/lru_cache.h"
#include "plan/tuner.h"
#include "torch/key_writer.h"

namespace chanwise::torch {
namespace {

constexpr std::size_t cache_capacity = 4096;  // that of the plan cache
constexpr std::size_t most_schemas = 64;
constexpr std::size_t scratch_alignment = 512;  // that of PyTorch's allocator

std::array<const Schema*, most_schemas> schemas{};

// A recipe with its problems planned. An allocation takes as long as half a launch, so the workspace and all tensors
// that are no results share one, which begins with the workspace.
struct Planned {
  Planned(Recipe given, std::size_t values, Device device, const Options& options) : recipe(std::move(given)) {
    for (const auto& step : recipe.steps | std::views::drop(1)) compile_ahead(step.first, device, options);
    for (const auto& step : recipe.steps) {
      scratch_bytes = std::max(scratch_bytes, plans.emplace_back(step.first, device, options).workspace_bytes());
    }
    for (auto buffer = static_cast<int>(values); const View& view : recipe.tensors) {
      std::optional<std::size_t>& offset = offsets.emplace_back();
      if (std::ranges::count(recipe.results, buffer++) > 0 || element_count(view.sizes) == 0) continue;
      offset = round_up(scratch_bytes, scratch_alignment);
      scratch_bytes = *offset + (extent_of(view).highest + 1) * size_of(view.dtype);
    }
  }

  Recipe recipe;
  std::vector<Plan> plans;
  std::vector<std::optional<std::size_t>> offsets;  // of the recipe's tensors that lie in the scratch memory
  std::size_t scratch_bytes = 0;
};

void add(Call& call, const Arguments& arguments, std::size_t index, Type type) {
  switch (type) {
    case Type::boolean:
      return call.add(arguments.number(index) != 0);
    case Type::number:
      return call.add(arguments.number(index));
    case Type::real:
      return call.add(arguments.real(index));
    case Type::string:
      return call.add(arguments.string(index));
    case Type::list:
    case Type::optional_list:
      return call.add(arguments.list(index));
    case Type::tensor:
    case Type::optional_tensor:
      return call.add_tensor(arguments.tensor(index));
    case Type::tensor_list:
      return call.add_tensors(arguments.tensors(index));
  }
}

void run_operator(const Schema& schema, Boxed* stack) {
  const Arguments arguments(stack, schema.types);
  Call call(schema);
  for (std::size_t index = 0; index < arguments.size(); ++index) add(call, arguments, index, schema.types[index]);
  for (OwnedTensor& result : call.run()) *stack++ = box(std::move(result));
}

// PyTorch's stable interface gives a kernel no context, so each schema needs a function of its own.
template <std::size_t Index>
void kernel(Boxed* stack, std::uint64_t /*arguments*/, std::uint64_t /*results*/) {
  run_operator(*schemas[Index], stack);
}

}  // namespace

void Call::add(Value value) {
  const double* const real = std::get_if<double>(&value);
  if (real != nullptr && *real != 0 && schema_.arguments[arguments_].ends_with("momentum")) add_momentum(*real);
  values_.at(count_++) = std::move(value);
  ++arguments_;
}

void Call::add_tensor(TensorHandle tensor) {
  if (tensor == nullptr) return add({});
  add_view(tensor);
  ++arguments_;
}

void Call::add_tensors(const std::vector<TensorHandle>& tensors) {
  values_.at(count_++) = std::ssize(tensors);
  for (const TensorHandle tensor : tensors) add_view(tensor);
  ++arguments_;
}

// The run can give only one, so norms that differ keep theirs in the plans. Those also refuse one that is not finite.
void Call::add_momentum(double momentum) {
  const bool is_shared = std::isfinite(momentum) && (momentum_ == 0 || momentum_ == momentum);
  momentum_ = is_shared ? momentum : NAN;
  is_shared ? momenta_.set(count_) : momenta_.reset();
}

void Call::add_view(TensorHandle tensor) try {
  if (!device_) device_ = device_of(tensor);
  addresses_.at(count_) = schema_.written[arguments_] ? mutable_data_of(tensor) : data_of(tensor);
  values_[count_++] = view_of(tensor, *device_);
} catch (const InvalidArgument& error) {
  throw InvalidArgument(schema_.arguments[arguments_] + ": " + error.what());
}

std::vector<OwnedTensor> Call::run() {
  static auto& cache = *new LruCache<std::string, std::shared_ptr<const Planned>>(cache_capacity);
  if (!device_) throw InvalidArgument(schema_.arguments[0] + " is empty");
  const Device device = *device_;
  std::string key;
  key.reserve(KeyWriter::usual_bytes);
  const Options options = current_options();
  // Tuning retires the plans that were made before it.
  KeyWriter{key}(std::array<std::uint64_t, 6>{
      reinterpret_cast<std::uintptr_t>(&schema_), tuning_count(), static_cast<std::uint64_t>(device.kind),
      static_cast<std::uint64_t>(device.index), options.allow_split, options.batch_invariant});
  const std::span values(values_.data(), count_);
  KeyWriter{key}(momenta_.to_ullong());
  for (std::size_t index = 0; index < count_; ++index) {
    if (!momenta_[index]) std::visit(KeyWriter{key}, values[index]);
  }
  const auto found = cache.get(key, [&] {
    Recipe translated = schema_.translate({values.begin(), values.end()}, device);
    return std::make_shared<const Planned>(std::move(translated), count_, device, options);
  });
  const auto& [recipe, plans, offsets, scratch_bytes] = *found;

  const OwnedTensor scratch = scratch_bytes > 0 ? allocate_workspace(scratch_bytes, device) : nullptr;
  auto* const memory = static_cast<std::byte*>(scratch ? data_of(scratch.get()) : nullptr);
  std::array<OwnedTensor, most_buffers> tensors;
  for (std::size_t index = 0; index < offsets.size(); ++index) {
    const std::size_t buffer = count_ + index;
    if (const auto& offset = offsets[index]; offset && memory != nullptr) {
      addresses_.at(buffer) = memory + *offset;
    } else {
      tensors.at(buffer) = allocate(recipe.tensors[index], device);
      addresses_[buffer] = data_of(tensors[buffer].get());
    }
  }
  void* const stream = current_stream(device);
  for (std::size_t step = 0; step < plans.size(); ++step) {
    const std::vector<int>& buffers = recipe.steps[step].second;
    Operands operands{};
    if (momenta_.any()) operands[momentum_slot] = std::bit_cast<void*>(momentum_);
    for (std::size_t slot = 0; slot < buffers.size(); ++slot) {
      if (buffers[slot] >= 0) operands.at(slot) = addresses_.at(buffers[slot]);
    }
    plans[step].run(operands, memory, stream);
  }
  std::vector<OwnedTensor> results;
  results.reserve(recipe.results.size());
  for (const int buffer : recipe.results) results.push_back(std::move(tensors.at(buffer)));
  return results;
}

std::size_t install_kernel(Schema schema) {
  static constexpr auto kernels = []<std::size_t... Index>(std::index_sequence<Index...>) {
    return std::array<BoxedKernel, most_schemas>{noted<kernel<Index>>...};
  }(std::make_index_sequence<most_schemas>());
  static std::atomic<std::size_t> count = 0;
  if (schema.types.size() > Arguments::capacity) throw InvalidArgument(schema.name + " has too many arguments");
  const std::size_t index = count++;
  schemas.at(index) = new Schema(std::move(schema));
  install_kernels({{schemas[index]->name.c_str(), kernels[index]}});
  return index;
}

const Schema& schema_of(std::size_t kernel) { return *schemas.at(kernel); }

void install_kernels(std::initializer_list<std::pair<const char*, BoxedKernel>> kernels, const char* space) {
  for (const char* key : {"CPU", "CUDA"}) {
    LibraryHandle library = nullptr;  // never deleted, which keeps its registrations
    check(abi().new_library(space, key, "chanwise", 0, &library));
    for (const auto& [name, kernel] : kernels) check(abi().library_impl(library, name, kernel, abi_version));
  }
}

}  // namespace chanwise::torch
