// From a problem to kernels on a card, where a compiler is at hand and where there is none.
#pragma once

#include <filesystem>
#include <utility>

#include "plan/choice.h"
#include "runtime/gpu/runtime.h"

namespace chanwise {

/// Loads the kernels of the best choice. If they are not stored and cannot be compiled, it takes the best schedule
/// whose kernels are, unless that is estimated at over twice the time.
std::pair<Choice, gpu::Program> load_choice(const Choice& best, const Problem& problem, Device device,
                                            const Options& options);

/// Stores in `folder` the kernels that this card would choose, with the split mode and without, and returns how many of
/// them were new. It needs no GPU. For matrix cores it adds their test, and the kernels for if they fail it.
int precompile(const Problem& problem, const Gpu& gpu, const std::filesystem::path& folder, Options options = {});

}  // namespace chanwise
