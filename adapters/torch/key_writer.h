// Appends to a cache's key the bytes that tell a value from every other.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "torch/tensor.h"

namespace chanwise::torch {

struct KeyWriter {
  static constexpr std::size_t usual_bytes = 1000;  // to reserve, as malloc is slower for more

  std::string& key;

  void bytes(const void* data, std::size_t size) const { key.append(static_cast<const char*>(data), size); }
  void range(const auto& values) const {
    (*this)(values.size());
    bytes(std::to_address(values.begin()), values.size() * sizeof(*values.begin()));
  }

  void operator()(std::monostate /*absent*/) const { (*this)(-1); }
  void operator()(const View& view) const {
    (*this)(view.alignment << 8 | static_cast<int>(view.dtype));
    range(view.sizes);
    range(view.strides);
  }
  void operator()(const std::string& text) const { range(text); }
  void operator()(const std::vector<Int>& list) const { range(list); }
  void operator()(const auto& number) const { bytes(&number, sizeof number); }
};

}  // namespace chanwise::torch
