// libchanwise_torch.so, which does on loading what `import chanwise.torch` does for a package from AOTInductor.
#include <exception>
#include <string>

#include "chanwise/torch.h"
#include "runtime/library_search.h"
#include "runtime/log.h"
#include "torch/convolution.h"
#include "torch/kernel.h"
#include "torch/threads.h"

using namespace chanwise;

namespace {

bool install() noexcept try {
  torch::install_recipe_operator();
  torch::use_threads();
  // Where libtorch's archive and PyTorch's wheels keep NVRTC or hipRTC.
  const std::filesystem::path libtorch = SharedLibrary::loaded("libtorch_cpu.so").path().parent_path();
  for (const char* folder : {".", "../../nvidia/cu13/lib", "../../nvidia/cuda_nvrtc/lib"}) {
    add_library_folder(libtorch / folder);
  }
  return true;
} catch (const std::exception& error) {
  warn_once(std::string("libchanwise_torch.so registered nothing: ") + error.what());
  return false;
}

const bool is_installed = install();

}  // namespace

int chanwise_torch_enable(int on) try {
  static const bool has_override = is_installed && torch::install_override();
  torch::override_is_on = has_override && on != 0;
  return static_cast<int>(has_override);
} catch (const std::exception&) {
  return 0;
}

const char* chanwise_torch_counters() try {
  thread_local std::string text;
  text.clear();
  for (const auto& [name, count] : counters()) text += (text.empty() ? "" : " ") + name + "=" + std::to_string(count);
  return text.c_str();
} catch (const std::exception&) {
  return "";
}
