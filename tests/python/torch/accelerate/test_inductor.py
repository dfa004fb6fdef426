"""Under `enable()`, `torch.compile` gets the same fusions."""

import copy
import pickle

import chanwise.torch as cw
import pytest
import torch
from accelerated import assert_same, block, images, step
from support import counting, run_python
from torch import nn
from torch._inductor import config
from torch._inductor.utils import run_and_get_code


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def runs_ours(model, x):
    with torch.autograd.profiler.profile() as profile:
        model(x)
    return any(event.key.startswith("chanwise::") for event in profile.key_averages())


def test_compiled_code_keeps_inductors_layout_is_cached_and_follows_the_switch(device):
    layers = nn.Conv2d(8, 8, 1, bias=False), block(), nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)
    stock, x = nn.Sequential(*layers, nn.Conv2d(8, 8, 1, bias=False)).to(device), images(device)
    for _ in range(2):
        torch._dynamo.utils.counters.clear()
        model = torch.compile(copy.deepcopy(stock), fullgraph=True)
        with cw.enabled(), config.patch(force_layout_optimization=True):
            results, (forward, backward) = run_and_get_code(step, model, x)  # which resets Dynamo first
    assert_same(results, step(stock, x))
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1
    for code in (forward, backward):
        ours = code[code.index("= torch.ops.chanwise") : code.rindex("= torch.ops.chanwise")]
        assert "(8192, 1, 256, 8)" in ours and "(8192, 1024, 32, 1)" not in ours

    with cw.enabled(), torch.compiler.set_stance("fail_on_recompile"):
        assert runs_ours(model, x)
    with counting() as calls, torch.compiler.set_stance("eager_on_recompile"):
        assert not runs_ours(model, x)
    assert not calls


class Counting:
    calls = 0

    def __call__(self, graph):
        Counting.calls += 1


def test_another_pass_still_runs_and_is_put_back():
    other = Counting()
    with config.patch(pre_grad_custom_pass=other):
        with cw.enabled():
            ours = config.pre_grad_custom_pass
            assert isinstance(pickle.loads(pickle.dumps(ours)).before, Counting)
            torch.compile(lambda x: x.t())(torch.ones(2, 2))
        assert config.pre_grad_custom_pass is other and Counting.calls == 1


def test_enable_waits_for_the_program_to_import_inductor():
    code = """
import sys, chanwise.torch as cw
cw.enable()
assert "torch._inductor" not in sys.modules and "torch._dynamo" not in sys.modules
from torch._inductor import config
assert config.pre_grad_custom_pass is not None
cw.disable()
assert config.pre_grad_custom_pass is None
"""
    result = run_python("-c", code)
    assert (result.returncode, result.stderr) == (0, "")


class LayerNormed(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.depthwise = nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.norm, self.linear = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(self.norm(self.depthwise(self.dense(x)).permute(0, 2, 3, 1)))


def test_a_layer_norm_reads_the_convolutions_result_where_it_lies(device):
    stock = LayerNormed().to(device, memory_format=torch.channels_last)
    x = images(device).contiguous(memory_format=torch.channels_last)
    with cw.enabled(), config.patch(force_layout_optimization=True):
        results, (forward, _) = run_and_get_code(step, torch.compile(copy.deepcopy(stock), fullgraph=True), x)
    assert_same(results, step(stock, x))
    between = forward[forward.index("= torch.ops.chanwise._depthwise") : forward.index("= torch.ops.chanwise._layer_n")]
    assert "empty_strided" not in between and "fused" not in between
