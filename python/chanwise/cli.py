"""The `chanwise` command."""

import argparse
import sys
from collections.abc import Sequence

from chanwise import _tune_command as tune
from chanwise._bench import command as bench

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a wrong result or a device that fails. A wrong command line exits with 2."""
    parser = argparse.ArgumentParser(prog="chanwise", description="Fast depthwise convolutions.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    bench.add_to(commands)
    tune.add_to(commands)
    options = parser.parse_args(arguments)
    try:
        status: int = options.run(options)
    except (RuntimeError, MemoryError) as error:
        print(f"chanwise: {error}", file=sys.stderr)
        return 1
    return status
