// Tells whether objects are as they were. Python would touch each value to count a reference, and miss the cache.
#include "python/module.h"

namespace chanwise::python {
namespace {

// Visits the class of each object and, if it is a dictionary, its keys and values. It stops when `visit` gives false.
bool walk(const nb::tuple& objects, const auto& visit) {
  for (const nb::handle object : objects) {
    if (!visit(object.type().ptr())) return false;
    if (!PyDict_Check(object.ptr())) continue;
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(object.ptr(), &position, &key, &value) != 0;) {
      if (!visit(key) || !visit(value)) return false;
    }
  }
  return true;
}

nb::list contents_of(const nb::tuple& objects) {
  nb::list contents;
  walk(objects, [&](PyObject* found) { return contents.append(nb::handle(found)), true; });
  return contents;
}

bool have_contents(const nb::tuple& objects, const nb::list& contents) {
  const auto count = static_cast<Py_ssize_t>(contents.size());
  Py_ssize_t index = 0;
  const auto is_next = [&](PyObject* found) {
    const Py_ssize_t own = index++;
    return own < count && found == PyList_GetItem(contents.ptr(), own);
  };
  return walk(objects, is_next) && index == count;
}

}  // namespace

void bind_snapshot(nb::module_& module) {
  module.def("contents_of", contents_of,
             nb::sig("def contents_of(objects: tuple[typing.Any, ...], /) -> list[typing.Any]"));
  module.def("have_contents", have_contents,
             nb::sig("def have_contents(objects: tuple[typing.Any, ...], contents: list[typing.Any], /) -> bool"));
}

}  // namespace chanwise::python
