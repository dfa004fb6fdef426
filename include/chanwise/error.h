// The exceptions that chanwise throws.
#pragma once

#include <stdexcept>

namespace chanwise {

/// The caller's mistake. It is thrown before any launch, so nothing has been written.
class InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

/// The driver, the compiler or the card is missing, or failed. The message says what to do.
class DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class OutOfDeviceMemory : public DeviceError {
 public:
  using DeviceError::DeviceError;
};

}  // namespace chanwise
