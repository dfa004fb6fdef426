"""Writes the first corpus of each fuzzer into a folder."""

import re
import sys
from pathlib import Path

from chanwise import _core

lines = [_core.problem_line(_core.random_problem(16 * index)) for index in range(300)]
# Mutation seldom makes a number much longer, so each line also comes with one that is near a limit.
extremes = [2**exponent - 1 for exponent in (15, 20, 24, 26, 30, 31, 32, 40, 47, 56, 60)]
for index, line in enumerate(list(lines)):
    for place, number in enumerate(re.finditer(r"(?<=[=x:,-])\d+", line)):
        lines.append(f"{line[: number.start()]}{extremes[(index + place) % len(extremes)]}{line[number.end() :]}")

corpora = {
    "problems": [*lines, f"\ufeff# a comment\r\n\r\n{lines[0]}\r\n", f"step 1\n[0] chanwise: {lines[1]} -> direct\n"],
    "tuning": [f"chanwise-tuning 1\ncard H100 sm_90 x132\n{line} -> direct [rows=4] 12.5 us\n" for line in lines[:9]],
}
for name, texts in corpora.items():
    folder = Path(sys.argv[1], name)
    folder.mkdir(exist_ok=True)
    for index, text in enumerate(texts):
        (folder / f"seed-{index}").write_text(text, encoding="utf-8")
