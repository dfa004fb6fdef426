"""The `chanwise` command."""

import argparse
from collections.abc import Sequence

from chanwise._cli import bench, check, doctor, explain, precompile, run, tune

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a wrong result or a device that fails. A wrong command line exits with 2."""
    parser = argparse.ArgumentParser(
        prog="chanwise",
        description="Fast depthwise convolutions, and the layers around them.",
        epilog="Each command's --help has examples.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (bench, check, explain, tune, precompile, doctor, run):
        command.add_to(commands)
    options = parser.parse_args(arguments)
    status: int = options.run(options)
    return status
