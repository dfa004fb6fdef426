"""What version 0.1 stored still opens, and gives the results that it gave there."""

import functools
import io
import lzma

import chanwise.torch as cw
import pytest
import torch
from chanwise.torch import quantization
from stored_models import FORMS, PICKLED, STORED, branched, layers, model, plain_network
from support import table

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable", "ignore:these layers")


def read(name):
    return torch.load(STORED / name, weights_only=not name.endswith("pickle"))


def into(module, state):
    module.load_state_dict(state)
    return module.eval()


def assert_gives(module, x, expected, share):
    assert (module(x) - expected).abs().max() <= share * expected.abs().max()


@table(
    layers=("layers", lambda state: into(layers(), state), 1e-5),
    fused=("fused", lambda state: into(cw.fuse(plain_network()), state), 1e-5),
    prepared=("prepared", lambda state: into(cw.prepare_qat(plain_network()), state), 0.02),
    int8=("int8", lambda state: quantization.load(plain_network(), state), 0.02),
)
def test_a_state_dict_and_a_pickle(row):
    name, load, share = row
    results = read("results.state")
    for module in (load(read(f"{name}.state")), read(f"{name}.pickle")):
        assert_gives(module, results["input"], results[name], share)


def test_branches_that_were_apart_are_merged_as_they_load():
    results, fused = read("results.state"), cw.fuse(branched())
    assert_gives(into(fused, read("branched.state")), results["input"], results["branched"], 1e-5)
    assert [name for name, _ in fused.named_parameters() if "weight" in name] == ["wide.0.weight", "large.0.weight"]
    assert_gives(read("branched.pickle"), results["input"], results["branched"], 1e-5)


@table(functions=("functions", 1e-5), int8=("int8", 0.02))
def test_an_exported_program(row):
    results = read("results.state")
    assert_gives(torch.export.load(STORED / f"{row[0]}.pt2").module(), results["input"], results[row[0]], row[1])


@functools.cache
def rewritten():
    return torch.load(io.BytesIO(lzma.decompress((STORED / "rewritten.pt.xz").read_bytes())), weights_only=True)


@pytest.mark.parametrize(("name", "form"), FORMS)
def test_the_keys_that_a_trace_gave(name, form):
    """The model that takes the state has other weights. What it then saves loads into another one."""
    if name == "norm_act":
        pytest.importorskip("timm")

    def opened(state):
        fresh = cw.fuse(model(name)) if "fused" in form else model(name)
        if "int8" in form:
            return quantization.load(fresh, state)
        return into(cw.prepare_qat(fresh) if "prepared" in form else fresh, state)

    x, saved = rewritten()["input"], rewritten()[f"{name} {form}"]
    first = opened(saved["state"])
    # Where a sum is now rounded at another point, it differs by a few of its 127 steps.
    assert_gives(first, x, saved["output"], 1e-5 if form == "fused" else 0.04)
    torch.testing.assert_close(opened(first.state_dict())(x), first(x), rtol=0, atol=0)


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_trace(name):
    x, saved = rewritten()["input"], rewritten()[f"{name} fused"]
    module = torch.load(io.BytesIO(saved["pickle"]), weights_only=False)
    assert_gives(module, x, saved["output"], 1e-5)
    assert_gives(cw.fuse(module), x, saved["output"], 1e-5)


def test_a_new_state_dict_that_lacks_a_layer_is_still_refused():
    fused = cw.fuse(model("conditional"))
    with pytest.raises(RuntimeError, match=r"Missing key.*norm\.weight"):
        fused.load_state_dict({key: value for key, value in fused.state_dict().items() if "norm" not in key})
