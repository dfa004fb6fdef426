"""`chanwise doctor`"""

import argparse
import importlib.metadata
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from chanwise import _core
from chanwise._commands import common

_SUMMARY = "show what chanwise finds on this machine, and how to mend what is missing"
_EXAMPLES = """
  chanwise doctor
  chanwise doctor --json

The exit status is 1 if something is broken. A machine with no NVIDIA driver is not: it uses the CPU."""

# Without a card, NVRTC is of use to `chanwise precompile`. Every release knows this one.
_COMMON_ARCHITECTURE = 80


class Finding(NamedTuple):
    subject: str
    status: Literal["ok", "absent", "broken"]
    detail: str  # unless all is well, it says what to do


def add_to(commands: Any) -> None:
    common.add_report(commands, "doctor", _SUMMARY, _EXAMPLES, _run)


def _run(options: argparse.Namespace) -> int:
    findings = [_cpu(), *_cuda(), _cache(), _package("torch", (2, 11)), _package("jax", (0, 9))]
    for finding in findings:
        if options.json:
            common.print_json(**finding._asdict())
        else:
            print(f"{finding.subject:8}{finding.status:8}{finding.detail}")
    return int(any(finding.status == "broken" for finding in findings))


def _cpu() -> Finding:
    chosen = _core.explain(_core.parse_problem("depthwise input=8x64x56x56 filter=7x7"), None, False)[0]
    return Finding("CPU", "ok", f"{chosen.algorithm}, on {len(os.sched_getaffinity(0))} cores")


def _cuda() -> Iterator[Finding]:
    version = _core.driver_major_version()
    try:
        # Asking for a first card that is not there raises the reason.
        cards = [_core.describe_gpu(index) for index in range(max(_core.gpu_count(), 1))]
        yield Finding("driver", "ok", f"for CUDA {version}")
    except RuntimeError as error:
        cards = []
        yield Finding("driver", "absent" if version is None else "broken", str(error))
    for index, card in enumerate(cards):
        yield Finding(f"GPU {index}", "ok", f"{card.name}, sm_{card.architecture}")
    for architecture in sorted({card.architecture for card in cards}) or [_COMMON_ARCHITECTURE]:
        try:
            yield Finding("NVRTC", "ok", "{} at {}".format(*_core.find_nvrtc(architecture)))
        except RuntimeError as error:
            yield Finding("NVRTC", "broken" if cards else "absent", str(error))


def _cache() -> Finding:
    remedy = "so each process compiles its own kernels. Set CHANWISE_CACHE_DIR to a writable folder."
    if (folder := _core.cache_folder()) is None:
        return Finding("cache", "broken", f"HOME is not set, {remedy}")
    sizes = [entry.stat().st_size for entry in folder.glob("kernels/*.kernel")]
    contents = f"{folder} holds {len(sizes)} kernels in {sum(sizes) / 2**20:.1f} MiB"
    try:
        nearest = next(path for path in (folder / "kernels", folder, *folder.absolute().parents) if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        if sizes:
            return Finding("cache", "ok", f"{contents}, and takes no more ({error.strerror})")
        return Finding("cache", "broken", f"{folder} cannot be written ({error.strerror}), {remedy}")
    return Finding("cache", "ok", contents)


def _package(name: str, oldest: tuple[int, int]) -> Finding:
    remedy = f'chanwise.{name} needs: pip install "{name}>={oldest[0]}.{oldest[1]}"'
    try:
        version = importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return Finding(name, "absent", remedy)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < oldest:
        return Finding(name, "broken", f"{version} is too old. {remedy}")
    return Finding(name, "ok", version)
