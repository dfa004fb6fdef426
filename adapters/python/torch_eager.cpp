// Calls an operator's kernel from Python, where PyTorch's dispatcher would do nothing but convert the arguments twice.
// That takes longer than the launches of a small layer.
#include <dlfcn.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <exception>
#include <span>

#include "plan/tuner.h"
#include "python/module.h"
#include "torch/kernel.h"
#include "torch/key_writer.h"

namespace chanwise::python {
namespace {

using torch::TensorHandle;
using torch::Type;
using KeySet = std::uint64_t;  // c10::DispatchKeySet

// What the stable interface lacks. Unless a release of PyTorch has all of it, every call goes through the dispatcher.
struct Internals {
  std::array<PyObject*, 2> classes{};  // torch.Tensor and nn.Parameter
  KeySet harmless_keys = 0;
  std::size_t key_set_index = 0;  // among the words of a c10::TensorImpl
  PyObject* (*wrap)(TensorHandle) = nullptr;
  void (*raise)(const std::exception_ptr&) = nullptr;
  bool (*has_function_mode)() = nullptr;
  bool (*has_profiler)() = nullptr;
  std::int8_t (*autocast_dtype)(std::int8_t device_type) = nullptr;
};
std::optional<Internals> internals;

// A Python tensor holds its at::Tensor right after its header.
TensorHandle handle_of(nb::handle tensor) { return reinterpret_cast<TensorHandle>(tensor.ptr() + 1); }
const KeySet* impl_of(nb::handle tensor) { return *reinterpret_cast<const KeySet* const*>(handle_of(tensor)); }

// The keys that modes, tracers and transforms have switched on for this thread. Those that are switched off follow.
const KeySet* included_keys() {
  thread_local const void* const keys = dlsym(torch::abi().cpu_library, "_ZN3c104impl26raw_local_dispatch_key_setE");
  return static_cast<const KeySet*>(keys);
}

// The sample's address and keys are as Python gives them, and prove the layouts that are assumed here.
bool find_internals(nb::handle sample, Address impl, KeySet keys, nb::handle parameter_class, KeySet harmless_keys) {
  constexpr std::size_t impl_words = 26;  // the most that PyTorch allows itself
  void* const library = dlopen("libtorch_python.so", RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr || included_keys() == nullptr || address_of(impl_of(sample)) != impl) return false;
  const std::span words(impl_of(sample), impl_words);
  Internals found{.classes = {sample.type().ptr(), parameter_class.ptr()},
                  .harmless_keys = harmless_keys,
                  .key_set_index = static_cast<std::size_t>(std::ranges::find(words, keys) - words.begin())};
  const auto find = [&]<class Signature>(Signature*& function, const char* name) {
    function = reinterpret_cast<Signature*>(dlsym(library, name));
    return function != nullptr;
  };
  if (found.key_set_index < impl_words && find(found.wrap, "_Z16THPVariable_WrapRKN2at10TensorBaseE") &&
      find(found.raise, "_ZN5torch29translate_exception_to_pythonERKNSt15__exception_ptr13exception_ptrE") &&
      find(found.has_function_mode, "_ZN2at4impl27torch_function_mode_enabledEv") &&
      find(found.has_profiler, "_ZN2at12hasCallbacksEv") &&
      find(found.autocast_dtype, "_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE")) {
    internals = found;
  }
  return internals.has_value();
}

bool is_harmless(KeySet keys, const Internals& known) { return (keys & ~known.harmless_keys) == 0; }

bool is_plain_tensor(nb::handle value, const Internals& known) {
  return std::ranges::count(known.classes, value.type().ptr()) > 0 &&
         is_harmless(impl_of(value)[known.key_set_index], known);
}

template <class Number>
bool read(nb::handle value, Number& number) {
  return (PyLong_CheckExact(value.ptr()) || PyFloat_CheckExact(value.ptr())) && nb::try_cast(value, number);
}

bool is_sequence(nb::handle value) { return PyList_CheckExact(value.ptr()) || PyTuple_CheckExact(value.ptr()); }

// Tells whether the argument is of the plainest kind.
bool add(torch::Call& call, nb::handle argument, Type type, const Internals& known) {
  switch (type) {
    case Type::boolean:
      call.add(argument.ptr() == Py_True);
      return PyBool_Check(argument.ptr());
    case Type::number:
      if (torch::Int number = 0; read(argument, number)) return call.add(number), true;
      return false;
    case Type::real:
      if (double number = 0; read(argument, number)) return call.add(number), true;
      return false;
    case Type::string:
      if (!PyUnicode_CheckExact(argument.ptr())) return false;
      return call.add(std::string(nb::borrow<nb::str>(argument).c_str())), true;
    case Type::list: {
      if (!is_sequence(argument)) return false;
      std::vector<torch::Int> numbers;
      numbers.reserve(nb::len(argument));
      for (const nb::handle item : argument) {
        if (!read(item, numbers.emplace_back())) return false;
      }
      return call.add(std::move(numbers)), true;
    }
    case Type::optional_tensor:
      if (argument.is_none()) return call.add_tensor(nullptr), true;
      [[fallthrough]];
    case Type::tensor:
      if (!is_plain_tensor(argument, known)) return false;
      return call.add_tensor(handle_of(argument)), true;
    default:
      return false;
  }
}

// NotImplemented if anything else might want to see the call: a subclass, a mode, a transform or the profiler.
nb::object call_kernel(std::optional<std::size_t> kernel, const nb::tuple& arguments) {
  const auto declined = [] { return nb::borrow(Py_NotImplemented); };
  if (!kernel || !internals) return declined();
  const Internals& known = *internals;
  const torch::Schema& schema = torch::schema_of(*kernel);
  if (arguments.size() != schema.types.size() || !is_harmless(*included_keys(), known) || known.has_function_mode() ||
      known.has_profiler()) {
    return declined();
  }

  std::vector<torch::OwnedTensor> results;
  try {
    torch::Call call(schema);
    for (std::size_t index = 0; const nb::handle argument : arguments) {
      if (!add(call, argument, schema.types[index++], known)) return declined();
    }
    const nb::gil_scoped_release unlocked;
    results = call.run();
  } catch (const InvalidArgument&) {
    throw;
  } catch (const std::exception&) {
    known.raise(std::current_exception());  // as torch.OutOfMemoryError, for one
    throw nb::python_error();
  }

  nb::list wrapped;
  for (const torch::OwnedTensor& result : results) {
    const nb::object tensor = result ? nb::steal(known.wrap(result.get())) : nb::none();
    if (!tensor.is_valid()) throw nb::python_error();
    if (results.size() == 1) return tensor;
    wrapped.append(tensor);
  }
  return results.empty() ? nb::none() : nb::object(nb::tuple(wrapped));
}

// Tells whether the value is of the plainest kind.
bool describe(const torch::KeyWriter& write, nb::handle value, const Internals& known, bool may_nest) {
  write(address_of(value.type().ptr()));
  if (is_plain_tensor(value, known)) {
    const TensorHandle tensor = handle_of(value);
    const std::span<const torch::Int> sizes = torch::sizes_of(tensor);
    write(std::array{torch::ask(torch::abi().get_dtype, tensor), torch::ask(torch::abi().get_device_index, tensor)});
    write.range(sizes);
    write.range(std::span(torch::ask(torch::abi().get_strides, tensor), sizes.size()));
    return true;
  }
  if (value.is_none() || PyBool_Check(value.ptr())) return write(value.ptr() == Py_True), true;
  if (torch::Int number = 0; PyLong_CheckExact(value.ptr())) return read(value, number) && (write(number), true);
  if (PyFloat_CheckExact(value.ptr())) return write(PyFloat_AsDouble(value.ptr())), true;
  if (std::string text; PyUnicode_CheckExact(value.ptr())) return nb::try_cast(value, text) && (write(text), true);
  if (!may_nest || !is_sequence(value)) return false;
  write(nb::len(value));
  for (const nb::handle item : value) {
    if (!describe(write, item, known, false)) return false;
  }
  return true;
}

// Equal for calls that differ only in their tensors' memory. None if an argument is unusual, or a tracer, a transform
// or a dispatch mode is at work.
nb::object signature_of(const nb::tuple& arguments) {
  if (!internals || !is_harmless(*included_keys(), *internals)) return nb::none();
  const Internals& known = *internals;
  const Options options = torch::current_options();
  std::string key;
  key.reserve(torch::KeyWriter::usual_bytes);
  const torch::KeyWriter write{key};
  write(std::array{included_keys()[1], tuning_count()});
  write(std::array{known.has_function_mode(), options.allow_split, options.batch_invariant});
  for (const std::int32_t type : {torch::abi().cpu_type, torch::abi().cuda_type}) {
    write(known.autocast_dtype(static_cast<std::int8_t>(type)));
  }
  for (const nb::handle argument : arguments) {
    if (!describe(write, argument, known, true)) return nb::none();
  }
  return nb::bytes(key.data(), key.size());
}

}  // namespace

void bind_torch_eager(nb::module_& module) {
  module.def("find_torch_internals", find_internals);
  module.def("call_torch_kernel", call_kernel, "kernel"_a.none(), "arguments"_a,
             nb::sig("def call_torch_kernel(kernel: int | None, arguments: tuple[typing.Any, ...]) -> typing.Any"));
  module.def("torch_signature", signature_of, "arguments"_a,
             nb::sig("def torch_signature(arguments: tuple[typing.Any, ...]) -> bytes | None"));
}

}  // namespace chanwise::python
