"""Lists and logs of problems: text as people save it, nothing dropped, little memory, and Ctrl-C."""

import signal
import subprocess
import sys
import time

import pytest
from chanwise import _core
from support import run_python, table

FIRST = "depthwise pass=grad_input input=2x8x14x14 filter=3x3 dtype=float32"
SECOND = "pad input=2x9 padding=0x-1 dtype=int8"
LIST = f"# layers\n{FIRST}\n\n{SECOND}\n"
LOG = f"chanwise: {FIRST} -> direct\nchanwise: compiled direct in 0.3 s\nchanwise: {SECOND} -> gather\n"


@pytest.mark.parametrize("text", [LIST, LOG], ids=["list", "log"])
@table(
    carriage_returns=lambda text: text.replace("\n", "\r"),
    windows=lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    joined_files=lambda text: text.replace("\n", "\n\ufeff"),
    capitals=str.upper,
    tabs=lambda text: text.replace(" ", "\t"),
    two_spaces=lambda text: text.replace(" ", "  "),
    no_break_spaces=lambda text: text.replace(" ", "\xa0"),
    typeset=lambda text: text.replace("x", "\xd7").replace("->", "\u2192").replace("-", "\u2212"),
    colours=lambda text: text.replace(" ", "\x1b[01;31m \x1b[m\x1b[K"),
)
def test_text_as_people_save_it(text, row):
    assert _core.problem_lines(row(text)) == [FIRST, SECOND]


@table(
    after_a_hash=f"### step 1 {LOG}",
    after_a_progress_bar=f" 10%|#    | 1/10\r 20%|##   | 2/10{LOG}",
    in_one_line=LOG.replace("\n", ""),
    after_a_warning=f"chanwise: warning: {FIRST} -> is slow {LOG}",
    among_other_output=f"{LOG}pad token=0 was added\ncausal lm=True\nconfig input=3x224x224\nchanwise: a -> b\n",
    among_problem_lines=f"{FIRST}  # by hand\nloss=3\nchanwise: {SECOND} -> gather",
    after_a_problem_line=f"{FIRST} chanwise: {SECOND} -> gather",
)
def test_every_entry_of_a_log_counts(row):
    assert _core.problem_lines(row) == [FIRST, SECOND]


@table(
    cut_off=(f"{LOG}chanwise: {FIRST[:-14]}", "line 4: an entry of the log is cut off"),
    cut_in_its_operator=(f"{LOG}chanwise: depthw", "line 4: an entry of the log is cut off"),
    cut_in_its_first_key=(f"{LOG}chanwise: depthwise inp", "line 4: an entry of the log is cut off"),
    without_its_prefix=(f"{LOG}[r0] {FIRST} -> direct", "line 4: "),
    misspelt_by_hand=(f"{LOG}{FIRST.replace('wise', 'wize')}", "line 4: 'depthwize'"),
    wrapped=(LOG.replace(" filter", "\nfilter"), "line 1: an entry of the log is cut off"),
    interleaved=(f"chanwise: {SECOND[:13]}{LOG}", "line 1: an entry of the log is cut off"),
    unknown_operator=(LOG.replace("pad ", "crop "), "line 3: 'crop'"),
    mistyped_by_hand=(f"{LOG}{FIRST.replace('input=', 'inptu=')}", "line 4: 'inptu="),
)
def test_a_damaged_entry_is_an_error(row):
    with pytest.raises(ValueError, match=row[1]):
        _core.problem_lines(row[0])


def test_a_long_list_takes_little_memory(tmp_path):
    (path := tmp_path / "list.txt").write_text(
        "".join(f"depthwise input={batch}x8x14x14 filter=3x3\n" for batch in range(1, 5001))
    )
    script = f"""
import sys
from chanwise.cli import main
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
main(["tune", "--dry-run", "--file", {str(path)!r}])
print(peak() - before, file=sys.stderr)
"""
    result = run_python("-c", script)
    assert len(result.stdout.splitlines()) == 20_000
    assert int(result.stderr) < 20_000  # KiB, and so one for each pass


def test_ctrl_c_ends_a_command_inside_one_long_call():
    slow = "depthwise pass=forward input=1x4x512x512 filter=201x201 padding=same"
    script = f"""
import signal
from chanwise.cli import main
signal.signal(signal.SIGINT, signal.default_int_handler)
main(["check", "--cpu", {SECOND!r}, {slow!r}])
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline().startswith(b"ok")
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert (process.wait(2), process.stderr.read()) == (130, b"chanwise: interrupted\n")
        finally:
            process.kill()
