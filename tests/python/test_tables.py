"""bench/tables.py: the manual shows the stored results, and its jobs take turns."""

import importlib
import sys
from pathlib import Path

import pytest
from support import run_python

BENCH = Path(__file__).resolve().parents[2] / "bench"


@pytest.fixture
def part(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(BENCH)])
    return lambda name: importlib.import_module(f"_tables.{name}")


def test_the_manual_shows_the_stored_results(part):
    page, results = part("page"), part("results")
    for path in page.PAGES:
        text = path.read_text()
        assert "<!-- generated: " in text and page.filled(text, results.read(results.STORED)) == text


def test_a_run_that_was_cut_off_replaces_only_its_own_cells(part, tmp_path):
    page, results = part("page"), part("results")
    with (tmp_path / "new.jsonl").open("w") as file:
        results.append(results.Result("training", "ConvNeXt-T", "chanwise", {"ms": 1234.2}, "Another GPU"), file)
        file.write('{"table": "training", "row": "MobileNetV2", "col')
    stored, merged = results.read(results.STORED), results.read(results.STORED, tmp_path / "new.jsonl")
    assert [cell for cell in merged if merged[cell] != stored[cell]] == [("training", "ConvNeXt-T", "chanwise")]

    table = page.filled("<!-- generated: training --><!-- end -->", merged)
    assert f"\n{table.partition('| 1234')[2][0]} Another GPU." in table
    page.draw(merged, tmp_path / "plot.svg")
    plot = (tmp_path / "plot.svg").read_text()
    assert "MobileNetV2" in plot and "ConvNeXt-T" not in plot  # its bars would be from two GPUs


SCHEDULER = """
import multiprocessing, sys, time
sys.path.append(sys.argv[1])
from _tables import scheduler
from _tables.results import Result
from _tables.scheduler import PROCESSES, Job

scheduler.ROUND_SECONDS = 0.1
ticks, timed, attempts = (PROCESSES.RawValue("q") for _ in range(3))

def busy():
    while not timed.value:
        ticks.value += 1
        time.sleep(0.001)
    return [Result("", "busy", "", {}, "")]

def quiet():
    before = ticks.value
    time.sleep(0.1)
    yield Result("", "quiet", "", {"ticks": ticks.value - before}, "")
    timed.value = 1

def broken():
    attempts.value += 1
    raise MemoryError

saved = []
missing = scheduler.run([Job(one.__name__, one) for one in (busy, quiet, broken)], saved.append, 3, 600)
assert [(result.row, result.figures) for result in saved] == [("quiet", {"ticks": 0}), ("busy", {})], saved
assert [job.name for job in missing] == ["broken"] and attempts.value == 2

endless = Job("endless", lambda: time.sleep(3600))
assert scheduler.run([endless], saved.append, 1, 0.2) == [endless]
for process in multiprocessing.active_children():
    process.join()
"""


def test_other_jobs_pause_for_a_timing_and_none_outlives_the_deadline():
    result = run_python("-c", SCHEDULER, str(BENCH))
    assert result.returncode == 0, result.stderr


def test_a_small_run_fills_the_cells_that_it_is_asked_for(part, tmp_path):
    only = "operators .* chanwise|training MobileNetV2 eager|inference RepLKNet-31B chanwise"
    result = run_python(
        str(BENCH / "tables.py"), "measure", str(tmp_path / "new"), "--small", "--jobs=2", "--only", only
    )
    assert result.returncode == 0, result.stderr
    assert part("results").read(tmp_path / "new").keys() == {
        ("training", "MobileNetV2", "eager"),
        ("inference", "RepLKNet-31B", "chanwise"),
        *(("operators", row, column) for row in part("rows").OPERATOR_LINES for column in ("eager", "chanwise")),
    }
