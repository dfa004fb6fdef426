"""`chanwise run`"""

import pytest
from chanwise.cli import main
from support import VECTOR, run_python

SCRIPT = """
import multiprocessing, sys
import causal_conv1d, chanwise, neighbour, torch

def report():
    torch.nn.Conv2d(4, 4, 3, groups=4)(torch.ones(1, 4, 5, 5))
    sys.stdout.write(f"{causal_conv1d.causal_conv1d_fn.__module__.split('.')[0]} {chanwise.counters()}\\n")

if __name__ == "__main__":
    report()
    if "--spawn" in sys.argv:
        child = multiprocessing.get_context("spawn").Process(target=report)
        child.start()
        child.join()
        raise RuntimeError(sys.argv[1:])
"""
REPORT = f"chanwise {{'{VECTOR}': 1}}"


@pytest.fixture
def script(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "causal_conv1d.py").write_text("from unbuilt import causal_conv1d_fn, causal_conv1d_update")
    (tmp_path / "train.py").write_text(SCRIPT)
    return tmp_path / "train.py"


def test_a_script_and_its_children_get_chanwise_and_it_keeps_its_arguments_and_errors(script):
    result = run_python("-m", "chanwise", "run", script, "--spawn", "-m", "--help", "--", "x")
    assert result.stdout.splitlines() == [REPORT] * 2, result.stderr
    assert result.returncode == 1 and "Traceback" in result.stderr
    assert result.stderr.endswith("RuntimeError: ['--spawn', '-m', '--help', '--', 'x']\n")


def test_a_script_has_an_absolute_path_and_stays_the_main_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = "import atexit, pickle\nclass State: ...\natexit.register(pickle.dumps, State())\nprint(__file__)"
    (tmp_path / "train.py").write_text(script, encoding="utf-8-sig", newline="\r\n")
    result = run_python("-m", "chanwise", "run", "train.py")
    assert (result.stdout, result.stderr) == (f"{tmp_path / 'train.py'}\n", "")


def test_a_module_of_the_program_stays_its_own(tmp_path):
    (tmp_path / "causal_conv1d.py").write_text("class CausalConv1d: ...")
    (tmp_path / "train.py").write_text("import causal_conv1d; print(causal_conv1d.CausalConv1d.__module__)")
    result = run_python("-m", "chanwise", "run", tmp_path / "train.py")
    assert (result.stdout, result.stderr) == ("causal_conv1d\n", "")


def test_a_module_under_torchrun(script, monkeypatch):
    monkeypatch.chdir(script.parent)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    result = run_python(*torchrun, "-m", "chanwise", "run", "-m", "train")
    assert (result.returncode, result.stdout.splitlines()) == (0, [REPORT] * 2), result.stderr


@pytest.mark.parametrize("arguments", [[], ["absent.py"]])
def test_a_missing_script_is_a_usage_error(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments])


@pytest.mark.parametrize(
    ("change", "cause"),
    [("sys.modules['torch'] = None", "import of torch"), ("torch.__version__ = Version('2.9.1')", "is PyTorch 2.9.1")],
)
def test_an_absent_or_old_pytorch_is_named_without_a_traceback(script, change, cause):
    start = f"import sys, torch; Version = type(torch.__version__); {change}; import chanwise.__main__"
    result = run_python("-c", start, "run", script)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert cause in result.stderr and 'pip install "torch>=2.11"' in result.stderr


ACCELERATED = """
import multiprocessing, pickle, torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.Identity())

    def forward(self, x):
        print(end="")
        return nn.Tanh()(self.layers[:2](x))

def report():
    model, x = Net(), torch.randn(4, 8, 32, 32)
    model(x)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    with torch.autograd.profiler.profile() as profile:
        model(x)
    names = [event.key for event in profile.key_averages()]
    more = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs
    print("aten::batch_norm" in names, more, b"chanwise" in pickle.dumps(model), flush=True)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
"""


def test_accelerate_reaches_a_childs_model_and_traces_it_once(tmp_path):
    (tmp_path / "train.py").write_text(ACCELERATED)
    result = run_python("-m", "chanwise", "run", "--accelerate", tmp_path / "train.py")
    assert result.stdout == "False 0 False\n", result.stderr
