"""`chanwise explain`"""

import argparse
from typing import Any

from chanwise import _core
from chanwise._cli import common

_SUMMARY = "list each algorithm's estimated time for a layer, or why it does not apply"
_EXAMPLES = """
  chanwise explain "depthwise input=64x128x56x56 filter=31x31 padding=same dtype=bfloat16"
  chanwise explain --card t4 --split "depthwise pass=grad_weight input=8x96x56x56 filter=7x7 padding=3"

Nothing is compiled or run. The first algorithm is the one that would run."""


def add_to(commands: Any) -> None:
    parser = common.add_report(commands, "explain", _SUMMARY, _EXAMPLES, _run)
    common.add_problems(parser)
    common.add_card(common.add_device(parser))
    common.add_split(parser)


def _run(options: argparse.Namespace) -> int:
    problems, card = common.problems_of(options), common.card_of(options)
    device = "CPU" if card is None else card.name
    for problem in problems:
        line, candidates = _core.problem_line(problem), _core.explain(problem, card, options.split)
        if options.json:
            common.print_json(problem=line, device=device, candidates=list(map(_fields, candidates)))
            continue
        print(f"{line}  # {device}")
        for rank, candidate in enumerate(candidates):
            estimate = f"{candidate.estimate_us:12,.1f} us, workspace {candidate.workspace_bytes:,} bytes"
            print(f"  {' ' if rank else '*'} {candidate.algorithm:16}{candidate.refusal or estimate}", flush=True)
    return 0


def _fields(candidate: _core.Candidate) -> dict[str, Any]:
    names = ("refusal",) if candidate.refusal else ("estimate_us", "workspace_bytes")
    return {name: getattr(candidate, name) for name in ("algorithm", *names)}
