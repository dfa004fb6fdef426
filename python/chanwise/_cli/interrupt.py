"""Makes a command obey Ctrl-C, even in the middle of a long call into the library or NumPy."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

from chanwise import _core

MESSAGE = "chanwise: interrupted\n"

_GRACE_MS = 1000
_SHOW_CURSOR = "\x1b[?25h"  # which a progress bar hides


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Ends the process if the block is still running a second after Ctrl-C.

    That skips all cleanup. So a command flushes each result that it prints, and saves a file only by renaming.
    """
    if threading.current_thread() is not threading.main_thread():  # signals are the business of that one
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    message = _SHOW_CURSOR + MESSAGE if os.isatty(2) else MESSAGE
    watchdog = threading.Thread(target=_core.exit_if_interrupted, args=(reader, _GRACE_MS, message), daemon=True)
    watchdog.start()
    previous = signal.set_wakeup_fd(writer)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.close(writer)
        watchdog.join()
        os.close(reader)
