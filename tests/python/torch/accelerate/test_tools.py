"""An accelerated model in the hands of PyTorch's other tools."""

import copy
import io
import pickle
from functools import partial

import chanwise.torch as cw
import pytest
import torch
from accelerated import Net, assert_same, block, captures, images, is_fused, pair, step
from support import needs_cuda, needs_jit_trace, table
from torch import nn
from torch.distributed import fsdp
from torch.utils.flop_counter import FlopCounterMode


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = block(), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        return x + self.head(self.block(x))


def warm_pair(device="cpu"):
    (stock, model), x = pair(Plain().to(device).eval()), images(device)
    model(x)
    return stock, model, x


def test_a_copy_has_its_own_weights_and_needs_no_capture():
    _, model, x = warm_pair()
    right, twin = model(x), copy.deepcopy(model)
    nn.init.zeros_(model.head.weight)
    del model
    with captures() as started:
        assert_same([twin(x)], [right])
    assert is_fused(twin, x) and not started


@table(copy=copy.copy, replica=nn.Module._replicate_for_data_parallel)
def test_a_shallow_copy_runs_its_own_parts(row):
    _, model, x = warm_pair()
    twin = row(model)
    twin._modules = {"block": nn.Identity(), "head": nn.Identity()}
    assert torch.equal(twin(x), 2 * x) and torch.equal(copy.deepcopy(twin)(x), 2 * x) and is_fused(model, x)


@table(module=Plain, graph_module=lambda: torch.fx.symbolic_trace(Plain()))
def test_a_pickle_holds_the_plain_model(row):
    (stock, model), x = pair(row().eval()), images()
    model(x)
    stored = pickle.dumps(model)
    assert b"chanwise" not in stored and torch.equal(pickle.loads(stored)(x), stock(x))
    assert is_fused(cw.accelerate(pickle.loads(stored)), x)


def test_a_saved_model_loads_with_weights_only():
    stock, model, x = warm_pair()
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals(list({type(module) for module in model.modules()})):
        assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=True)(x), stock(x))


@pytest.mark.filterwarnings("ignore:.*(torch.jit|TorchScript|deprecated)")
@table(
    trace=pytest.param(torch.jit.__dict__.get("trace"), marks=needs_jit_trace),
    script=pytest.param(lambda model, x: torch.jit.script(model), marks=needs_jit_trace),
    fx=lambda model, x: torch.fx.symbolic_trace(model),
    export=lambda model, x: torch.export.export(model, (x,)).module(),
    strict_export=lambda model, x: torch.export.export(model, (x,), strict=True).module(),
)
def test_a_captured_program_holds_only_pytorch(row):
    stock, model, x = warm_pair()
    program = row(model, x)
    assert "chanwise" not in str(getattr(program, "inlined_graph", None) or program.graph)
    assert_same([program(x)], [stock(x)])
    assert is_fused(model, x)


def test_transforms_and_modes_see_the_same():
    stock, model, x = warm_pair()

    def results(model):
        def loss(parameters, image):
            return torch.func.functional_call(model, parameters, image[None]).square().mean()

        parameters = dict(model.named_parameters())
        gradients = torch.func.vmap(torch.func.grad(loss), (None, 0))(parameters, x)
        with FlopCounterMode(display=False) as counter:
            model(x)
        other = torch.func.functional_call(model, {name: 2 * one for name, one in parameters.items()}, x)
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x, create_graph=True)
        second = torch.autograd.grad(slope.square().sum(), x)
        tangent = torch.func.jvp(model, (x,), (x,))[1]
        return [*gradients.values(), torch.tensor(float(counter.get_total_flops())), other, *second, tangent]

    assert_same(results(model), results(stock))


@pytest.mark.parametrize("way", ["after", "method", "before", "part", "function", "hooked"])
def test_the_users_compile_gets_the_graphs_that_it_got(way):
    def graphs_of(accelerate):
        torch.compiler.reset()
        torch.manual_seed(0)
        graphs, model = [], Plain()

        def backend(graph, _):
            return lambda *inputs: graphs.append([node.target for node in graph.graph.nodes]) or graph(*inputs)

        if way == "hooked":
            model.block.register_forward_hook(lambda module, inputs, y: 2 * y)
        if way in ("after", "hooked"):
            model = torch.compile(accelerate(model), backend=backend, fullgraph=True)
        elif way == "method":
            accelerate(model).compile(backend=backend)
        elif way == "before":
            model = accelerate(torch.compile(model, backend=backend))
        elif way == "part":
            model.block = torch.compile(model.block, backend=backend)
            accelerate(model)
        else:
            model.head.forward = torch.compile(lambda x: x.sin(), backend=backend)
            accelerate(model)
        return model(images()), graphs

    (y, graphs), (right, right_graphs) = graphs_of(cw.accelerate), graphs_of(lambda model: model)
    assert_same([y], [right])
    assert graphs == right_graphs and len(graphs) == 1


def test_dynamo_is_left_as_it_was():
    def state():
        counts = {name: torch._dynamo.utils.counters[name].copy() for name in ("frames", "graph_break")}
        return torch._dynamo.config.get_config_copy(), counts, torch.distributions.Distribution._validate_args

    before = state()
    cw.accelerate(Net(lambda self, x: print() or self.block(x)))(images())
    assert state() == before


@table(fuse=cw.fuse, prepare_qat=cw.prepare_qat)
def test_our_own_rewriters_see_the_plain_model(row):
    stock, model, x = warm_pair()
    right, result = row(stock), row(model)
    assert repr(result) == repr(right)
    assert_same([result.train(row is cw.prepare_qat)(x)], [right.train(row is cw.prepare_qat)(x)])


@table(
    before=lambda model: cw.prepare_qat(cw.accelerate(model)), after=lambda model: cw.accelerate(cw.prepare_qat(model))
)
def test_quantised_layers_are_not_traced(row):
    stock, x = nn.Sequential(block()[2:4], nn.ReLU(), nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)), images()
    right, prepared = cw.prepare_qat(stock), row(stock)
    with captures() as started:
        assert torch.equal(prepared(x), right(x))
        with torch.no_grad():
            assert torch.equal(cw.convert(prepared)(x), cw.convert(right)(x))
    assert not started


@needs_cuda
def test_data_parallel():
    stock, model, x = warm_pair("cuda")
    results = nn.parallel.parallel_apply(nn.parallel.replicate(model, [0, 0]), x.chunk(2))
    assert_same([torch.cat(results), nn.DataParallel(model, [0])(x)], [stock(x)] * 2)


@needs_cuda
@pytest.mark.parametrize("warm_ups", [0, 3])
def test_a_cuda_graph_replays_a_whole_step(warm_ups):
    (stock, model), x = pair(block().cuda()), images("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())

    def run(model):
        y = model(x)
        return [y.detach(), *torch.autograd.grad(y.square().sum(), [model[2].weight, model[3].bias]), *model.buffers()]

    with torch.cuda.stream(stream):
        run(copy.deepcopy(stock))  # for PyTorch's own sake
        for _ in range(warm_ups):
            run(model), run(stock)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # JAX's threads may be polling
        results = run(model)
    x.detach().normal_()
    graph.replay()
    assert_same(results, run(stock))
    assert is_fused(model, x)


@pytest.fixture
def one_rank(device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend = "nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def sharded(model):
    mesh = torch.distributed.init_device_mesh(model.head.weight.device.type, (1,))
    return fsdp.fully_shard(model.block, mesh=mesh) and fsdp.fully_shard(model, mesh=mesh)


def flattened(model, **options):
    policy, device = fsdp.wrap.ModuleWrapPolicy([nn.Sequential]), model.head.weight.device
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, **options)


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@table(
    ddp=nn.parallel.DistributedDataParallel,
    fsdp2=sharded,
    fsdp1=flattened,
    fsdp1_original=partial(flattened, use_orig_params=True),
)
def test_distributed_wrappers_before_or_after(row, device, one_rank):
    plain, x, outcomes = Plain().to(device), images(device), []
    for change in (row, lambda model: row(cw.accelerate(model)), lambda model: cw.accelerate(row(model))):
        model = change(copy.deepcopy(plain))
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        step(model, x)
        optimizer.step()
        with captures() as started:
            outcomes.append(step(model, x)[:2])
            assert is_fused(partial(step, model), x) == (change is not row) and not started
    assert_same(outcomes[1] + outcomes[2], outcomes[0] * 2)
