#include "torch/arguments.h"

#include <algorithm>

namespace chanwise::torch {
namespace {

// An optional value is a pointer, null or from `new`, to the boxed value itself.
bool is_optional(Type type) { return type == Type::optional_tensor || type == Type::optional_list; }

// A list does not own the handles in it.
void delete_items(ListHandle tensors) {
  std::size_t size = 0;
  abi().list_size(tensors, &size);
  for (std::size_t position = 0; position < size; ++position) {
    Boxed item = 0;
    abi().list_get_item(tensors, position, &item);
    abi().delete_tensor(reinterpret_cast<TensorHandle>(item));
  }
}

}  // namespace

Arguments::Arguments(const Boxed* stack, std::span<const Type> types) : types_(types) {
  std::copy_n(stack, types.size(), values_.begin());
}

Arguments::~Arguments() {
  for (std::size_t index = 0; index < types_.size(); ++index) {
    const Type type = types_[index];
    if (type <= Type::real || values_[index] == 0) continue;
    if (type == Type::tensor || type == Type::optional_tensor) {
      abi().delete_tensor(reinterpret_cast<TensorHandle>(handle(index)));
    } else if (type == Type::string) {
      abi().delete_string(reinterpret_cast<StringHandle>(values_[index]));
    } else {
      if (type == Type::tensor_list) delete_items(reinterpret_cast<ListHandle>(handle(index)));
      abi().delete_list(reinterpret_cast<ListHandle>(handle(index)));
    }
    if (is_optional(type)) delete reinterpret_cast<Boxed*>(values_[index]);
  }
}

Boxed Arguments::handle(std::size_t index) const {
  const Boxed value = values_[index];
  return is_optional(types_[index]) && value != 0 ? *reinterpret_cast<const Boxed*>(value) : value;
}

std::string Arguments::string(std::size_t index) const {
  const char* characters = nullptr;
  check(abi().string_c_str(reinterpret_cast<StringHandle>(values_[index]), &characters));
  return characters;
}

TensorHandle Arguments::tensor(std::size_t index) const {
  const auto tensor = reinterpret_cast<TensorHandle>(handle(index));
  return is_optional(types_[index]) && tensor != nullptr && !is_defined(tensor) ? nullptr : tensor;
}

std::vector<Int> Arguments::list(std::size_t index) const {
  const auto list = reinterpret_cast<ListHandle>(handle(index));
  std::size_t size = 0;
  if (list != nullptr) check(abi().list_size(list, &size));
  std::vector<Int> items(size);
  for (std::size_t position = 0; position < size; ++position) {
    Boxed item = 0;
    check(abi().list_get_item(list, position, &item));
    items[position] = static_cast<Int>(item);
  }
  return items;
}

std::vector<TensorHandle> Arguments::tensors(std::size_t index) const {
  const std::vector<Int> items = list(index);
  std::vector<TensorHandle> handles(items.size());
  std::ranges::transform(items, handles.begin(), [](Int item) { return reinterpret_cast<TensorHandle>(item); });
  return handles;
}

Boxed box(OwnedTensor tensor) {
  TensorHandle handle = tensor.release();
  if (handle == nullptr) check(abi().new_undefined_tensor(&handle));
  return reinterpret_cast<Boxed>(handle);
}

}  // namespace chanwise::torch
