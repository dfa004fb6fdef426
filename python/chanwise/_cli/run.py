"""`chanwise run`"""

import argparse
import multiprocessing.spawn
import os
import runpy
import sys
import types
from pathlib import Path
from typing import Any

from chanwise._cli import common

_SUMMARY = "run a PyTorch program, unedited, with enable() on and the drop-ins installed"
_EXAMPLES = """
  chanwise run train.py --epochs 90
  chanwise run --accelerate train.py
  chanwise run -m package.train
  torchrun --nproc-per-node 8 -m chanwise run train.py

Processes that it starts through multiprocessing get chanwise too. The exit status is the program's."""


def add_to(commands: Any) -> None:
    parser = common.add_parser(commands, "run", _SUMMARY, _EXAMPLES)
    parser.usage = "%(prog)s [-h] [--accelerate] [-m] SCRIPT [ARGUMENT ...]"
    parser.add_argument("--accelerate", action="store_true", help="also accelerate every model that it calls")
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT names a module, as for python -m")
    parser.add_argument("program", metavar="SCRIPT", nargs=argparse.REMAINDER, help="the program and its arguments")
    parser.set_defaults(run=lambda options: _run(options, parser))


def _run(options: argparse.Namespace, parser: argparse.ArgumentParser) -> int:
    if not options.program:
        parser.error("name a script to run")
    program = options.program[0]
    if not options.module and not os.path.isfile(program):
        parser.error(f"there is no file {program}")

    # The program sees the arguments and the path that `python` would have given it.
    sys.argv = options.program
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if options.module else os.path.dirname(os.path.realpath(program))
    try:
        _activate(options.accelerate)
    except ImportError as error:
        parser.exit(1, f'chanwise: {error}; this command needs: pip install "torch>=2.11"\n')
    # Unlike with runpy's public functions, it stays __main__ at its end, when a thread may still pickle its classes.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if options.module:
        runpy._run_module_as_main(program)  # type: ignore[attr-defined]
    else:
        main.__file__ = os.path.abspath(program)
        exec(compile(Path(program).read_bytes(), main.__file__, "exec"), vars(main))
    return 0


def _activate(accelerate: bool) -> None:
    import chanwise.compat
    import chanwise.torch
    from chanwise.torch._accelerate import raft
    from chanwise.torch._accelerate.model import accelerate_every_model

    chanwise.compat.install()
    chanwise.torch.enable()
    raft.serve(raft.is_enabled)
    if accelerate:
        accelerate_every_model()
    # A spawned process unpickles this dictionary before it imports the program.
    usual = multiprocessing.spawn.get_preparation_data
    multiprocessing.spawn.get_preparation_data = lambda name: usual(name) | {"chanwise": _Activation(accelerate)}


class _Activation:
    """Takes effect when it is unpickled."""

    def __init__(self, accelerate: bool) -> None:
        self.accelerate = accelerate

    def __reduce__(self) -> tuple[Any, tuple[bool]]:
        return _activate, (self.accelerate,)
