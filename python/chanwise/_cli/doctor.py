"""`chanwise doctor`"""

import argparse
import importlib.metadata
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from chanwise import _core
from chanwise._cli import common

_SUMMARY = "show what chanwise finds on this machine, and how to fix what is missing"
_EXAMPLES = """
  chanwise doctor
  chanwise doctor --json

The exit status is 1 if something is broken. A missing GPU driver is no fault: chanwise then uses the CPU."""

# Without a card, a compiler is of use to `chanwise precompile`. Every release knows these, NVIDIA's and AMD's.
_COMMON_CARDS = ("a100", "mi250")

_UNTRIED = "; compiled and emulated, not yet run on AMD hardware. `chanwise check` verifies this GPU"
_NO_MATRIX_CORES = "its matrix cores have not passed their test, and are not used. CHANWISE_LOG=1 shows why"


class Finding(NamedTuple):
    subject: str
    status: Literal["ok", "absent", "broken"]
    detail: str  # unless all is well, it says what to do


def add_to(commands: Any) -> None:
    common.add_report(commands, "doctor", _SUMMARY, _EXAMPLES, _run)


def _run(options: argparse.Namespace) -> int:
    findings = [_cpu(), *_gpus(), _cache(), _package("torch", (2, 11)), _package("jax", (0, 9))]
    for finding in findings:
        if options.json:
            common.print_json(**finding._asdict())
        else:
            print(f"{finding.subject:8}{finding.status:8}{finding.detail}")
    return int(any(finding.status == "broken" for finding in findings))


def _cpu() -> Finding:
    chosen = _core.explain(_core.parse_problem("depthwise input=8x64x56x56 filter=7x7"), None, False)[0]
    return Finding("CPU", "ok", f"{chosen.algorithm}, on {len(os.sched_getaffinity(0))} cores")


def _gpus() -> Iterator[Finding]:
    on_hip = _core.uses_hip()
    version = _core.driver_major_version(on_hip)
    try:
        # Asking for a first card that is not there raises the reason.
        cards = [_core.describe_gpu(index) for index in range(max(_core.gpu_count(), 1))]
        yield Finding("driver", "ok", f"HIP {version}" if on_hip else f"for CUDA {version}")
    except RuntimeError as error:
        cards = []
        # HIP comes with some wheels, so only the kernel's driver is a sign of a card.
        expected = os.path.exists("/dev/kfd") if on_hip else version is not None
        yield Finding("driver", "broken" if expected else "absent", str(error))
    for index, card in enumerate(cards):
        yield Finding(f"GPU {index}", "ok", f"{card.name}, {card.target}{_UNTRIED if card.is_amd else ''}")
        if card.avoids_matrix_cores:
            yield Finding(f"GPU {index}", "absent", _NO_MATRIX_CORES)
    common_card = next(card for card in _core.known_cards() if card.name == _COMMON_CARDS[on_hip])
    compiler = "hipRTC" if on_hip else "NVRTC"
    for card in {card.target: card for card in cards or [common_card]}.values():
        try:
            yield Finding(compiler, "ok", "{} at {}".format(*_core.find_compiler(card)))
        except RuntimeError as error:
            yield Finding(compiler, "broken" if cards else "absent", str(error))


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
