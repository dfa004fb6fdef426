"""Under `accelerate`, a model's own code does what it did."""

import functools
import gc
import logging
import os
import random
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import chanwise.torch as cw
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerated import Net, assert_same, assert_same_steps, block, captures, images, is_fused, pair, step
from chanwise.torch._accelerate.model import forward_of
from chanwise.torch._accelerate.snapshot import Snapshot
from support import counting, on_chanwise, table
from torch import nn
from torch.utils.checkpoint import checkpoint

LOGGER = logging.getLogger(__name__)


def test_it_keeps_the_model_and_can_be_undone(device):
    model, x = Net().to(device), images(device)
    before = [(one, type(one), set(vars(one))) for one in model.modules()], list(model.state_dict()), repr(model)
    assert cw.accelerate(model) is model and is_fused(model, x)
    with captures() as started:
        assert is_fused(cw.accelerate(model), x) and not started
    assert not is_fused(cw.accelerate(model, False), x)
    after = [(one, type(one), set(vars(one))) for one in model.modules()], list(model.state_dict()), repr(model)
    assert after == before


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"^model must be"):
        cw.accelerate(torch.relu)
    with pytest.raises(TypeError, match=r"^enabled must be"):
        cw.accelerate(Net(), "no")


def test_every_one_of_many_sequential_models_is_fused(device):
    assert all(is_fused(cw.accelerate(block(taps).to(device)), images(device)) for taps in range(1, 21, 2))


def test_it_follows_changes_of_mode_and_of_the_model(device):
    models, x = pair(Net().to(device)), images(device)
    changes = [
        lambda model: model,
        lambda model: model.eval(),
        lambda model: model.train().block[0].eval().requires_grad_(False),
        lambda model: setattr(model.block[3], "momentum", 0.5),
        lambda model: model.block.__setitem__(4, nn.Hardswish()),
        lambda model: model.block[2].weight.data.mul_(2),
        lambda model: model.to(memory_format=torch.channels_last),
    ]
    for change in changes:
        for model in models:
            change(model)
        assert_same_steps(*models, x)
    assert_same_steps(*(model.double() for model in models), x.double())


@table(no_grad=torch.no_grad, inference=torch.inference_mode, default_device=partial(torch.device, "cpu"))
def test_contexts(row, device):
    (stock, model), x = pair(Net().to(device)), images(device)
    with row():
        assert_same([model(x), *model.buffers()], [stock(x), *stock.buffers()])
        assert model(x).requires_grad == stock(x).requires_grad and is_fused(model, x)


def test_autocast_may_come_and_go(device):
    (stock, model), x = pair(Net().to(device)), images(device)
    for is_on in (False, True, False):
        with torch.autocast(device, torch.bfloat16, is_on):
            torch.testing.assert_close(model(x), stock(x), rtol=0.03, atol=0.03)


@table(
    cumulative=lambda: block(momentum=None),
    without_statistics=lambda: block(track_running_stats=False, affine=False),
    synchronised=lambda: nn.SyncBatchNorm.convert_sync_batchnorm(block()),
    lazy=lambda: nn.Sequential(nn.LazyBatchNorm2d(), block()),
    weight_norm=lambda: nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 3, groups=8)), block()),
    dropout=lambda: nn.Sequential(nn.Dropout(), block(), nn.Dropout2d()),
)
def test_layers(row, device):
    stock, model = ((torch.manual_seed(0), row().to(device))[1] for _ in range(2))
    assert_same_steps(stock, cw.accelerate(model), images(device))


def test_a_cumulative_norm_does_not_hold_back_the_others(device):
    model = cw.accelerate(nn.Sequential(nn.BatchNorm2d(8, momentum=None), block()).to(device))
    model(images(device))
    assert {"1.0", "1.2", "1.3"} <= {layer for row in cw.explain(model) if row.reason is None for layer in row.layers}


def counts(self, x):
    self.notes.append(len(self.notes))
    return self.block(x) * len(self.notes)


def prints(self, x):
    print("called")
    return self.block(x)


def warns(self, x):
    warnings.warn("careful", stacklevel=1)
    return self.block(x)


def recovers(self, x):
    y = self.block(x)
    try:
        return y + torch.linalg.cholesky(-x.new_ones(1, 1))
    except torch.linalg.LinAlgError:
        return y


def hooks_a_tensor(self, x):
    y = self.block(x)
    y.register_hook(lambda gradient: self.notes.append(1))
    return y


@functools.cache
def noise():
    return torch.rand(())


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, notes):
        ctx.notes = notes
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.notes.append(1)
        return gradient * -len(ctx.notes), None


@table(
    counts=counts,
    prints=prints,
    warns=warns,
    recovers=recovers,
    hooks_a_tensor=hooks_a_tensor,
    own_function=lambda self, x: Reversal.apply(self.block(x), self.notes),
    branches_on_data=lambda self, x: self.block(x) if x.sum() > 0 else -self.block(x),
    caches=lambda self, x: self.block(x) * noise(),
    masks=lambda self, x: self.block(x)[x > 0],
    python_random=lambda self, x: self.block(x) * random.random(),
    numpy_random=lambda self, x: self.block(x) * np.random.rand(),
    asks_if_compiled=lambda self, x: self.block(x) + torch.compiler.is_compiling(),
    deprecated_call=lambda self, x: F.softmax(self.block(x)),
)
def test_code_runs_once_with_its_effects_and_its_layers_are_fused(row, device, capsys):
    x, outcomes = images(device), []
    for model in pair(Net(row).to(device)):
        model.notes = []
        random.seed(0), np.random.seed(0), noise.cache_clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [one.clone() for seed in range(2) for one in step(model, x, seed=seed)]
        draws = random.random(), np.random.rand(), torch.rand(1, device=device).item()
        outcomes.append((results, (model.notes[:], draws, [str(one.message) for one in caught], capsys.readouterr())))
    assert_same(outcomes[1][0], outcomes[0][0])
    assert outcomes[1][1] == outcomes[0][1]
    with warnings.catch_warnings(record=True):
        warnings.simplefilter("ignore")
        assert is_fused(model, x)


def checks(self, x):
    assert x.shape[0] > 1, "too few"
    return self.block(x)


@table(
    one_value=(lambda self, x: self.block(x), (1, 8, 1, 1)),
    channels=(lambda self, x: self.block(x), (4, 7, 9, 9)),
    rank=(lambda self, x: self.block(x), (4, 8)),
    assertion=(checks, (1, 8, 9, 9)),
)
def test_errors_are_the_same_and_leave_the_model_as_fast(row, device, caplog):
    code, shape = row
    (stock, model), errors = pair(Net(code).to(device)), []
    for one in (stock, model):
        with pytest.raises((ValueError, RuntimeError, AssertionError)) as raised:
            one(torch.ones(shape, device=device))
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1] and all(record.levelno < logging.WARNING for record in caplog.records)
    assert_same_steps(stock, model, images(device))
    assert all(row.kind != "forward" for row in cw.explain(model))


@table(
    forward=lambda model, hook: model.block[2].register_forward_hook(hook),
    before=lambda model, hook: model.block[1].register_forward_pre_hook(hook),
    backward=lambda model, hook: model.block[3].register_full_backward_hook(hook),
    before_backward=lambda model, hook: model.block.register_full_backward_pre_hook(hook),
    on_the_model=lambda model, hook: model.register_forward_hook(hook),
    on_a_parameter=lambda model, hook: model.block[0].weight.register_hook(hook),
    everywhere=lambda model, hook: nn.modules.module.register_module_forward_hook(hook),
)
def test_a_hook_added_later_sees_the_same(row, device):
    x, seen = images(device), ([], [])
    for model, notes in zip(pair(Net().to(device)), seen, strict=True):
        step(model, x)

        def hook(*arguments, notes=notes):
            notes.extend(one.clone() for one in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(one))

        with row(model, hook):
            step(model, x), step(model, x)
        step(model, x)
    assert seen[0]
    assert_same(seen[1], seen[0])
    assert all(row.kind != "forward" for row in cw.explain(model))


def test_an_error_inside_a_with_block_still_ends_it():
    def looks_up(self, x, index):
        with torch.no_grad(), torch.autocast("cpu"):
            return self.block(x)[index]

    with pytest.raises(IndexError):
        cw.accelerate(Net(looks_up))(images(), torch.tensor([9]))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_transformer_keeps_its_fast_path_which_zeroes_the_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1).eval()
    (stock, model), x, mask = pair(encoder), torch.randn(2, 80, 8), torch.arange(80) >= torch.tensor([[80], [50]])
    with torch.no_grad():
        assert_same([model(x, None, mask)], [stock(x, None, mask)])


def test_a_cache_among_the_arguments_and_a_notice_leave_one_graph(monkeypatch):
    notices = []
    monkeypatch.setattr(logging.Logger, "warning_once", lambda self, text: notices.append(text), raising=False)

    def fills(self, x, cache):
        cache["y"] = self.block(x)
        if not torch.compiler.is_compiling():
            LOGGER.warning_once("slow")
            torch._dynamo.mark_static_address(cache["y"])
        return cache["y"]

    model = cw.accelerate(Net(fills))
    for cache in ({}, {}):
        assert model(images(), cache) is cache["y"] and cache["y"]._dynamo_static_input_type
    assert notices == ["slow"] * 2 and [row.reason for row in cw.explain(model)] == [None]


@table(
    attribute=lambda layer: setattr(layer, "eps", 0.5),
    mode=lambda layer: layer.eval(),
    hook=lambda layer: layer.register_forward_pre_hook(print),
    hook_table=lambda layer: setattr(layer, "_forward_hooks", {0: print}),
    method=lambda layer: setattr(layer, "forward", print),
    kind=lambda layer: setattr(layer, "__class__", nn.InstanceNorm2d),
    parameter=lambda layer: setattr(layer, "bias", None),
    frozen=lambda layer: layer.weight.requires_grad_(False),
    data=lambda layer: setattr(layer.weight, "data", layer.weight.data.double()),
    child=lambda layer: layer.add_module("child", nn.Identity()),
)
def test_a_snapshot_notices_any_change_to_a_layer(row):
    snapshot = Snapshot(model := Net())
    model(images()).sum().backward()
    assert snapshot.holds(model)
    row(model.block[3])
    assert not snapshot.holds(model)


def test_a_snapshot_notices_another_order_of_layers():
    model = nn.Sequential(nn.ReLU(), nn.Tanh(), nn.Sigmoid())
    del model[0]  # which leaves an OrderedDict
    snapshot = Snapshot(model)
    assert snapshot.holds(model)
    model._modules.move_to_end("0")
    assert not snapshot.holds(model)


def test_changes_are_followed_once_a_snapshot_stands_in_for_the_guards():
    def scales(self, x):
        return self.block(x) * self.scale

    class Scale(nn.Module):
        def forward(self, x):
            return x * self.factors[0]

    stock, x = Net(scales), images()
    stock.scale, stock.block[4] = 1, Scale()
    stock.block[4].factors = [1.0]
    models = pair(stock)
    changes = [
        lambda model: model.block[4].factors.__setitem__(0, 2.0),
        lambda model: setattr(model, "scale", 3),
        lambda model: setattr(model.block[0], "eps", 0.5),
        lambda model: setattr(model, "block", model.block[:2]),
    ]
    for change in changes:
        assert_same_steps(*models, x), assert_same_steps(*models, x)
        assert forward_of(models[1]).graphs._latest[1].holds(models[1])
        for model in models:
            change(model)
    assert_same_steps(*models, x)


def test_a_patched_forward_is_followed(monkeypatch):
    (stock, model), x = pair(Net()), images()
    assert_same_steps(stock, model, x)
    monkeypatch.setattr(nn.SiLU, "forward", lambda self, x: 2 * x)
    assert_same_steps(stock, model, x)
    stock.block[1].forward = model.block[1].forward = torch.tanh
    assert_same_steps(stock, model, x)


def assert_follows(change, stock):
    """Three calls, after which a snapshot stands in for the guards, and one after the change."""
    models, x = pair(stock), images(side=8)
    for model in models * 3:
        model(x)
    for model in models:
        change(model)
    assert_same(*([model(x)] for model in reversed(models)))
    assert all(row.kind != "forward" for row in cw.explain(models[1]))


def test_a_weight_may_be_untied():
    stock = Net(lambda self, x: self.gain.sum() * self.block(x))
    stock.gain = stock.block[0].weight
    assert_follows(lambda model: setattr(model, "gain", nn.Parameter(torch.ones(1))), stock)


def test_a_layer_may_be_renamed():
    stock = Net(lambda self, x: sum(len(name) * head(self.block(x)) for name, head in self.heads.items()))
    stock.heads = nn.ModuleDict({"a": nn.Tanh()})
    assert_follows(lambda model: model.heads.update({"longer": model.heads.pop("a")}), stock)


def test_any_patched_method_is_followed(monkeypatch):
    assert_follows(lambda model: monkeypatch.setattr(nn.Conv2d, "_conv_forward", lambda self, x, *_: -x), Net())


def test_a_patched_class_method_is_followed():
    class Scaled(Net):
        factor = classmethod(lambda cls: 1)

    stock = Scaled(lambda self, x: self.block(x) * self.factor())
    assert_follows(lambda model: setattr(Scaled, "factor", classmethod(lambda cls: 2)), stock)


def test_the_environment_is_followed(monkeypatch):
    stock = Net(lambda self, x: self.block(x) * (2 if os.environ.get("TWICE_AS_LARGE") else 1))
    assert_follows(lambda model: monkeypatch.setenv("TWICE_AS_LARGE", "1"), stock)


def test_a_process_group_may_start_after_the_first_call():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def start(model):
        if not dist.is_initialized():
            dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())

    try:
        assert_follows(start, Net(lambda self, x: self.block(x) * (2 if dist.is_initialized() else 1)))
    finally:
        dist.destroy_process_group()


def test_a_model_may_have_its_own_list_of_modules():
    stock = Net()
    stock.modules = list(stock.block)
    assert is_fused(pair(stock)[1], images())


def test_other_methods_reach_accelerated_parts():
    model = cw.accelerate(Net())
    assert is_fused(model.forward, images())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_keep_nothing_and_count_batches_as_before(reentrant, device):
    stock, model = pair(Net(lambda self, x: checkpoint(self.block, x, use_reentrant=reentrant)).to(device))
    x, sizes = images(device), []
    assert_same_steps(stock, model, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda one: sizes.append(one.nbytes) or one, lambda one: one):
        model(x.requires_grad_())
    assert sum(sizes) <= 1.2 * x.nbytes and is_fused(partial(step, model), x)


def test_a_checkpoint_recomputes_as_it_ran_though_a_hook_has_gone():
    models, x = pair(Net(lambda self, x: checkpoint(self.block, x, use_reentrant=False))), images()
    for model in models:
        step(model, x)
        with model.block[1].register_forward_hook(lambda *arguments: None):
            y = model(x.requires_grad_())
        y.square().mean().backward()
    assert_same(*([one.grad for one in model.parameters()] for model in models))


def test_many_sizes_take_few_graphs(device):
    stock, model = pair(Net().to(device))
    with captures() as started:
        for batch, side in [(4, 32), (3, 32), *((2 + index % 3, 33 + index) for index in range(8))]:
            x = images(device, batch, side)
            assert_same(step(model, x), step(stock, x))
    assert len(started) <= 3 and is_fused(model, x)


def test_a_number_on_a_schedule_costs_only_the_module_that_reads_it():
    (stock, model), x = pair(Net(lambda self, x, rate: self.block(x) * rate)), images()
    with captures() as started:
        for index in range(12):
            assert_same(step(model, x, index / 7), step(stock, x, index / 7))
    assert len(started) <= 3 and is_fused(model, x, 0.1)


def test_after_the_limit_the_code_runs():
    (stock, model), x = pair(Net(lambda self, x, name: self.block[0](x) * len(name))), images()
    with captures() as started:
        for name in ("a" * length for length in range(12)):
            assert_same(step(model, x, name), step(stock, x, name))
    assert len(started) == 8 and "too many" in cw.explain(model)[0].reason


def test_with_nothing_to_fuse_the_parts_are_left_alone():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))
    with captures() as started, counting() as calls:
        for batch in range(1, 5):
            cw.accelerate(model)(torch.ones(batch, 4)) if batch == 1 else model(torch.ones(batch, 4))
    assert len(started) == 1 and not calls and all(part._compiled_call_impl is None for part in model)


def test_a_lone_depthwise_convolution_needs_no_enable(device):
    stock, model = pair(nn.Conv2d(8, 8, 9, groups=8).to(device))
    x = images(device)
    with on_chanwise(2):
        results = step(model, x)
    assert_same(results, step(stock, x))


def test_threads_share_a_model_and_its_graph(device):
    (stock, model), barrier = pair(Net().to(device).eval()), threading.Barrier(4)
    inputs = [images(device) for _ in range(4)]
    with captures() as started, ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: (barrier.wait(), model(x))[1], inputs))
    assert_same(results, [stock(x) for x in inputs])
    assert len(started) == 1


def test_nothing_outlives_its_last_reference():
    model, x = cw.accelerate(Net()), images()
    gc.disable()
    try:
        model(x), model(x), model(x)
        weight = model.block[2].weight
        torch.utils.swap_tensors(weight, nn.Parameter(weight.detach().clone()))  # refuses a tensor that is referred to
        references = [weakref.ref(one) for one in (model, weight, x)]
        del model, weight, x
        assert [one() for one in references] == [None] * 3
    finally:
        gc.enable()


def test_it_explains_itself(capsys):
    model = cw.accelerate(nn.Sequential(block(), Net(prints)))
    assert cw.explain(model) == [] and "has run" in capsys.readouterr().out
    model(images())
    rows = cw.explain(model)
    assert [row.layers for row in rows if row.kind == "forward"] == [("",), ("1",)]
    assert {"0.0", "0.3", "1.block.2"} <= {layer for row in rows if row.reason is None for layer in row.layers}
    assert all(words in capsys.readouterr().out for words in ["test_user_code.py:"])


def test_a_list_that_it_changes_may_later_be_its_own():
    def appends(self, x, items):
        items.append(1)
        return self.block(x) * len(self.items)

    stock, x, results = Net(appends), images(side=8), []
    stock.items = [1]
    for model in pair(stock):
        model(x, [1])
        results.append([model(x, model.items)])
    assert_same(*reversed(results))
