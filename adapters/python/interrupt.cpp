// Ends a command that Ctrl-C cannot reach, since Python only notices a signal between two calls.
#include <nanobind/stl/string.h>
#include <poll.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>
#include <tuple>

#include "python/module.h"

namespace chanwise::python {
namespace {

// `pipe` gives the number of each signal that arrives. Returns once it is closed, unless that takes too long after
// SIGINT.
void exit_if_interrupted(int pipe, int grace_ms, const std::string& message) {
  sigset_t all{};
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);  // so that none cuts the waits short
  for (char number = 0; number != SIGINT;) {
    if (read(pipe, &number, 1) != 1) return;
  }
  pollfd closing{.fd = pipe, .events = 0, .revents = 0};
  if (poll(&closing, 1, grace_ms) != 0) return;
  std::ignore = write(STDERR_FILENO, message.data(), message.size());
  std::_Exit(128 + SIGINT);
}

}  // namespace

void bind_interrupt(nb::module_& module) { module.def("exit_if_interrupted", exit_if_interrupted, WithoutGil()); }

}  // namespace chanwise::python
