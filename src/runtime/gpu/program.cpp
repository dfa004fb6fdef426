// Loads a list of launches, and launches them.
#include <algorithm>
#include <array>
#include <memory>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "runtime/cuda/tensor_maps.h"
#include "runtime/gpu/compiler.h"
#include "runtime/gpu/platforms.h"
#include "runtime/gpu/runtime.h"
#include "runtime/matrix_cores.h"
#include "runtime/tensor_maps.h"

namespace chanwise::gpu {
namespace {

/// Every operand and the workspace, even if some are passed twice.
constexpr std::size_t max_pointers = 2 * std::tuple_size_v<Operands>;

template <class Platform>
class Loaded {
 public:
  Loaded(int device, std::vector<Launch> launches) : card_(Platform::card(device)) {
    for (Launch& launch : launches) {
      if (launch.blocks == 0) continue;  // The driver rejects an empty grid.
      if (launch.pointers.size() > max_pointers) throw std::logic_error("a launch has too many pointer arguments");
      if (has_twin_lanes(launch.kernel)) launch.threads *= 2;
      const auto function = Platform::load(launch, device);
      steps_.push_back(
          {.function = function, .tensor_maps = tensor_map_count(launch.kernel), .launch = std::move(launch)});
    }
  }

  void run(const Operands& operands, void* workspace, void* stream) const {
    const typename Platform::Scope scope(card_);
    for (const auto& [function, tensor_maps, launch] : steps_) {
      // The driver takes the address of each argument, and only reads through it.
      std::array<const void*, 1 + max_pointers> arguments{launch.parameters.data()};
      std::array<void*, max_pointers> pointers;
      for (std::size_t index = 0; index < launch.pointers.size(); ++index) {
        pointers[index] = launch.address(index, operands, workspace);
        arguments[1 + index] = static_cast<const void*>(&pointers[index]);
      }
      ParameterSpace parameters;
      if (tensor_maps > 0) {
        std::ranges::copy(launch.parameters, parameters.bytes);
        arguments[0] = parameters.bytes;
      }
      for (int index = 0; index < tensor_maps; ++index) {
        const TensorMap map = tensor_map_of(launch, index);
        cuda::encode_tensor_map(parameters.bytes + index * sizeof map, map, pointers.at(map.pointer));
      }
      Platform::enqueue(function, launch, static_cast<typename Platform::Stream>(stream),
                        const_cast<void**>(arguments.data()));
    }
  }

 private:
  struct Step {
    typename Platform::Function function;
    int tensor_maps;
    Launch launch;
  };

  typename Platform::Card card_;
  std::vector<Step> steps_;
};

}  // namespace

Program::Program(Device device, std::vector<Launch> launches) {
  if (launches.size() > 1) compile_ahead(std::span(launches).subspan(1), describe(device));
  on_card(device, [&]<class Platform>(Platform) {
    run_ = std::bind_front(&Loaded<Platform>::run,
                           std::make_shared<const Loaded<Platform>>(device.index, std::move(launches)));
  });
}

void Program::run(const Operands& operands, void* workspace, void* stream) const { run_(operands, workspace, stream); }

}  // namespace chanwise::gpu
