"""Includes point one way, as docs/contributing/architecture.md says."""

import re
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "src"
LAYERS = ["device", "core", "runtime", "simd", "ops", "plan"]


def includes():
    for file in sorted(path for path in SOURCES.rglob("*") if path.is_file()):
        for name in re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE):
            if not name.startswith("chanwise/"):
                yield file.relative_to(SOURCES), Path(name)


def operator_of(path):
    return path.parts[1] if path.parts[0] == "ops" and len(path.parts) > 2 and path.parts[1] != "shared" else None


def test_no_layer_includes_a_later_one():
    upward = [(a, b) for a, b in includes() if LAYERS.index(b.parts[0]) > LAYERS.index(a.parts[0])]
    assert not upward


def test_within_ops_only_an_operator_includes_its_own_files():
    foreign = [(a, b) for a, b in includes() if a.parts[0] == "ops" and operator_of(b) not in (None, operator_of(a))]
    assert not foreign
