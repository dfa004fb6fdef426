// A function of a driver that was loaded at run time, whose failure is an exception.
#pragma once

#include "chanwise/error.h"
#include "runtime/shared_library.h"

namespace chanwise {

/// `Fail(name, result)` throws. A result of zero is success.
template <class Signature, auto Fail>
class CheckedCall;

template <class Result, class... Arguments, auto Fail>
class CheckedCall<Result(Arguments...), Fail> {
 public:
  CheckedCall(const SharedLibrary& library, const char* name)
      : name_(name), function_(library.function<Result(Arguments...)>(name)) {}

  void operator()(Arguments... arguments) const {
    if (const Result result = function_(arguments...); result != 0) Fail(name_, result);
  }

  /// For cleaning up, where a failure has been reported already or the driver has shut down, and for mere questions.
  Result ignoring_failure(Arguments... arguments) const { return function_(arguments...); }

 private:
  const char* name_;
  Result (*function_)(Arguments...);
};

}  // namespace chanwise
