// Runs a package from AOTInductor without Python, on an input of the given shape whose element i is sin(i).
//
//   run_package model.pt2 8 3 224 224
#include <ATen/ops/arange.h>
#include <chanwise/torch.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cstdio>
#include <exception>
#include <string>
#include <vector>

int main(int argc, char** argv) try {
  if (argc < 3) {
    std::fputs("usage: run_package PACKAGE SIZE...\n", stderr);
    return 2;
  }
  std::vector<std::int64_t> shape;
  for (int index = 2; index < argc; ++index) shape.push_back(std::stoll(argv[index]));

  // Linking the library is enough for chanwise's own layers. This also takes over the depthwise nn.Conv2d layers.
  chanwise_torch_enable(1);

  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  const at::Device device(model.get_metadata().at("AOTI_DEVICE_KEY"));
  at::Tensor input = at::arange(c10::multiply_integers(shape), at::kDouble).sin().view(shape).to(device, at::kFloat);
  // A package reads its input in the layout of the example that it was exported with.
  if (input.dim() == 4) input = input.contiguous(at::MemoryFormat::ChannelsLast);

  for (const at::Tensor& output : model.run({input})) {
    std::printf("output: sum %.9g, norm %.9g\n", output.sum().item<double>(), output.norm().item<double>());
  }
  std::printf("counters: %s\n", chanwise_torch_counters());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
