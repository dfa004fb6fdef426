"""A `forward` that makes fewer passes than the module's own, and runs that one whenever it could tell the difference.

It holds no state: what it runs is read from the module's source, again after a copy, and under conditions that each
call checks.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from chanwise.torch._ops.jit_trace import is_tracing
from chanwise.torch._ops.transforms import is_transformed
from chanwise.torch._rewrite.layers import CONVS, is_depthwise, is_int8, is_stock, twin_of
from chanwise.torch._rewrite.merging import Image
from chanwise.torch._rewrite.nodes import Role, is_addition, layer_of, role_of
from chanwise.torch._rewrite.one_path import Kinds, OnePath, kinds_of
from chanwise.torch._rewrite.passes import Pass, passes_in
from chanwise.torch._rewrite.rules import Join, Rules, branches_of
from chanwise.torch._rewrite.stand_ins import Zeros
from chanwise.torch._rewrite.step import Step, like_input
from chanwise.torch._rewrite.values import Call, Unreadable
from chanwise.torch.nn._layer import Layer, has_hooks

Steps = list[tuple[Callable[..., Tensor], fx.Node]]  # each with its input

_SHORTCUTS: "weakref.WeakValueDictionary[int, Shortcut]" = weakref.WeakValueDictionary()
_MOST_PROGRAMS = 4  # an attribute that changes with each call must not cost a reading each time
_OPTIONS = ("stride", "padding", "dilation", "padding_mode", "groups", "activation", "alpha", "beta", "eps")
_ACTIVATION_OPTIONS = ("min_val", "max_val", "negative_slope", "approximate")


@dataclass(eq=False)
class Program:
    kinds: Kinds
    conditions: Callable[[], bool]
    hookless: list[nn.Module]
    run: Callable[..., Any] | None = None  # None where the module's own forward is as good
    tensors: Sequence[Tensor] = ()  # that it has computed weights from
    versions: Sequence[tuple[int, int]] = ()
    hooks_made: int = -1  # in the whole process, when none was last found

    def holds(self, is_compiling: bool) -> bool:
        # To look for hooks takes longer than a small layer runs, and PyTorch counts those that it registers.
        if is_compiling or self.hooks_made != RemovableHandle.next_id:
            if _has_global_hooks() or any(map(has_hooks, self.hookless)):
                return False
            if not is_compiling:
                self.hooks_made = RemovableHandle.next_id
        return self.conditions()


class Plan:
    """The joins and passes that only this module's `forward` can make, as they reach beyond any one child."""

    def __init__(self, module: nn.Module, kinds: Kinds | None = None, *, weights: bool = True) -> None:
        self.weights, self.failure = weights, ""
        self.joins: list[Join] = []
        self.passes: list[Pass] = []
        self.reasons: dict[fx.Node, str] = {}
        self.reading = first = OnePath()
        try:
            self.reasons, joins, passes = _joins_in(first.read(module, kinds), weights)
            if opened := _to_open([*joins, *passes], first):
                self.reading = OnePath(first, opened)
                _, self.joins, self.passes = _joins_in(self.reading.read(module, kinds), weights)
        except Unreadable as error:
            self.failure = str(error)
        taken = {node for join in self.joins for node in join.nodes}
        # No layer computes one of timm's norms without its activation.
        if any(not node.meta.get("is_whole", True) and node not in taken for node in self.reading.graph.nodes):
            self.joins, self.passes = [], []

    def needs_weights(self, join: Join) -> bool:
        return self.weights and (bool(join.norms) or join.has_branches)


class Shortcut:
    """Stands in a module's `__dict__` as its `forward`."""

    def __init__(self, module: nn.Module, images: Mapping[nn.Module, tuple[Any, ...]]) -> None:
        self.module, self.images = module, images
        self.key = id(self)
        _SHORTCUTS[self.key] = self
        self.programs: dict[bool, list[Program]] = {False: [], True: []}  # by whether they may compute weights

    def __reduce__(self) -> Any:
        return Shortcut, (None, {}), {"module": self.module, "images": self.images}

    def __getattr__(self, name: str) -> Any:
        """To `inspect` and the exporters it looks like the module's own."""
        if name not in ("__wrapped__", "__code__", "__name__", "__qualname__", "__annotations__"):
            raise AttributeError(name)
        own = type(self.module).forward.__get__(self.module)
        return own if name == "__wrapped__" else getattr(own, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if is_transformed():  # a transform's tensors do not tell their layout, and must not be kept
            return type(self.module).forward(self.module, *arguments, **keywords)
        kinds, is_compiling = kinds_of(arguments, keywords), torch.compiler.is_compiling()
        if is_compiling:
            _prepare(self.key, kinds)
        # Weights that are kept would have no gradient, and no place in a recorded graph.
        program = self.program(kinds, not (is_compiling or torch.is_grad_enabled() or is_tracing()), is_compiling)
        if program is not None and program.run is not None:
            return program.run(*arguments, *keywords.values())
        return type(self.module).forward(self.module, *arguments, **keywords)

    def program(self, kinds: Kinds, weights: bool, is_compiling: bool = False) -> Program | None:
        programs = self.programs[weights]
        for program in programs:
            if program.kinds == kinds and program.holds(is_compiling):
                if not program.tensors or versions_of(program.tensors) == program.versions:
                    return program
                programs = self.programs[weights] = [one for one in programs if one is not program]
        is_symbolic = any(issubclass(kind, fx.Proxy) for _, kind, _ in kinds)  # torch.fx is to see every layer
        if is_compiling or is_symbolic or len(programs) >= _MOST_PROGRAMS or _has_global_hooks():
            return None
        programs.append(program := self.compiled(kinds, Plan(self.module, kinds, weights=weights)))
        return program

    def compiled(self, kinds: Kinds, plan: Plan) -> Program:
        reading, graph = plan.reading, plan.reading.graph
        steps: dict[fx.Node, Steps] = {}
        tensors: list[Tensor] = []
        for join in plan.joins:
            # Leaving inference mode turns gradients on, and without the outer block torch.export would leave them so.
            with torch.no_grad(), torch.inference_mode(False), torch.no_grad():
                steps[join.nodes[-1]] = self.steps(join, plan.needs_weights(join))
            for layer in filter(lambda one: one is not None, map(layer_of, join.nodes)):
                reading.rely_on_bare(layer)
                reading.rely_on_code(layer)
                _rely_on_options(reading, layer, _ACTIVATION_OPTIONS)
                if not (plan.needs_weights(join) or (isinstance(layer, CONVS) and is_depthwise(layer))):
                    continue  # it is called as it is, or gives zeros whatever its options
                _rely_on_options(reading, layer, (*_OPTIONS, *["training"] * bool(join.norms)))
                if plan.needs_weights(join):
                    for name, tensor in (layer._parameters | layer._buffers).items():
                        reading.rely_on(layer, name)
                        tensors += [] if tensor is None else [tensor]
        for layer in [layer_of(node) for one in plan.passes for node in one.nodes if layer_of(node) is not None]:
            reading.rely_on_bare(layer)
            _rely_on_options(reading, layer, _OPTIONS + _ACTIVATION_OPTIONS)
        inputs = [node.name for node in graph.find_nodes(op="placeholder")]
        run = reading.code.function(inputs, [*_lines(_statements(plan, steps))]) if plan.joins or plan.passes else None
        return Program(kinds, reading.checker(), list(reading.hookless), run, tensors, versions_of(tensors))

    def steps(self, join: Join, needs_weights: bool) -> Steps:
        """Each takes the one before as its residual."""
        if join.only_adds_zeros:
            source = join.addends[0].args[0]
            return [
                (functools.partial(like_input, leads=join.leader is source, widens=source in join.widening), source)
            ]
        if needs_weights:
            images = {layer: Image(*image) for layer, image in self.images.items()}
            calls = [(one.filter.to_layer(), one.terms[0].source) for one in branches_of(join, images)]
        else:
            calls = [(layer_of(term.conv), term.source) for term in join.terms]
        steps: Steps = []
        for index, (layer, source) in enumerate(calls):
            addend = join.addends[0] if join.addends and not index else None
            step = Step(
                layer,
                join.activation if index + 1 == len(calls) else "identity",
                input_leads=join.leader is source and addend is not source,
                residual_leads=bool(index) or join.leader is addend,
                input_widens=source in join.widening,
                residual_widens=bool(index) or addend in join.widening,
            )
            steps.append((step, source))
        return steps


def add_shortcuts(model: nn.Module, images: Mapping[nn.Module, Image]) -> dict[nn.Module, Plan]:
    """Gives one to each module that gains from it, and returns the plans of all that might have."""
    plans = {}
    for module in model.modules():
        parts = list(module.modules())
        is_code = type(module).forward is not nn.Module.forward and not isinstance(module, (*CONVS, Layer))
        can_gain = isinstance(module, nn.LayerNorm) or any(
            isinstance(one, (*CONVS, Zeros)) or is_int8(one) for one in parts
        )
        if is_code and can_gain and "forward" not in vars(module) and not is_stock(module):
            plans[module] = plan = Plan(module)
            if plan.joins or plan.passes:
                shortcut = Shortcut(module, {one: tuple(images[one]) for one in parts if one in images})
                vars(module).update(
                    forward=shortcut, _replicate_for_data_parallel=functools.partial(_replica_of, module)
                )
                for one in (model, module):
                    vars(one)["__prepare_scriptable__"] = functools.partial(_scriptable, one)
    return plans


def remove_shortcuts(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("__prepare_scriptable__", None)
        if isinstance(vars(module).get("forward"), Shortcut):
            del vars(module)["forward"], vars(module)["_replicate_for_data_parallel"]


def _scriptable(module: nn.Module) -> nn.Module:
    """What torch.jit.script compiles in its place: the same layers and tensors, with their own code."""
    twins = {one: twin_of(one) for one in module.modules()}
    for twin in twins.values():
        twin._modules.update({name: twins[child] for name, child in twin._modules.items() if child is not None})
    remove_shortcuts(twins[module])
    return twins[module]  # type: ignore[no-any-return]


def _replica_of(module: nn.Module) -> nn.Module:
    """A replica of `DataParallel` has layers of its own, and lives for one call."""
    replica: nn.Module = type(module)._replicate_for_data_parallel(module)
    del vars(replica)["forward"], vars(replica)["_replicate_for_data_parallel"]
    return replica


def _prepare(key: int, kinds: Kinds) -> None:
    """Dynamo runs this rather than trace it, and can pass it only constants."""
    _SHORTCUTS[key].program(kinds, False)


vars(_prepare)["_dynamo_marked_constant"] = True  # as torch.compiler.assume_constant_result does, which imports Dynamo


def _rely_on_options(reading: OnePath, layer: nn.Module, names: Sequence[str]) -> None:
    for name in names:
        if name in vars(layer):
            reading.rely_on(layer, name)


def _joins_in(graph: fx.Graph, weights: bool) -> tuple[dict[fx.Node, str], list[Join], list[Pass]]:
    """Passes come only with `weights`, so a compiler, an exporter and autograd see PyTorch's operations there."""

    def is_wanted(join: Join) -> bool:
        if len(join.addends) > 1 or not all(isinstance(one, fx.Node) for one in join.addends):
            return False
        if any(role_of(node) is Role.ZEROS for node in join.nodes) or (weights and join.has_branches):
            return True
        if not rules.is_depthwise(join):
            return bool(join.norms) and not is_addition(join.nodes[-1])
        return bool(join.norms or join.addends) or join.activation != "identity" or len(join.terms) > 1

    rules = Rules(graph, weights=weights)
    joins = list(rules.largest(is_wanted))
    return rules.reasons, joins, list(passes_in(graph, joins)) if weights else []


def _to_open(joins: list[Join | Pass], reading: OnePath) -> set[nn.Module | None]:
    """The modules that this one's joins run through, and so on for their joins, since it bypasses their shortcuts."""
    owners = {join: [None, *(one.module for one in _common_calls(join))][-1] for join in joins}
    opened: set[nn.Module | None] = {owner for owner in owners.values() if owner is None}
    while True:
        own = [join for join, owner in owners.items() if owner in opened]
        nodes = {node for join in own for node in join.reach}
        needed = {call.module for node in nodes for call in node.meta["calls"]}
        needed |= {call.module for call in reading.followed if _is_passed_within(call.result, nodes)}
        if needed <= opened:
            return opened
        opened |= needed


def _common_calls(join: Join | Pass) -> list[Call]:
    return [call for call in join.nodes[0].meta["calls"] if all(call in node.meta["calls"] for node in join.nodes)]


def _is_passed_within(value: Any, nodes: set[fx.Node]) -> bool:
    return isinstance(value, fx.Node) and value in nodes and next(iter(value.users), None) in nodes


class _Statement(NamedTuple):
    node: fx.Node  # that it assigns
    code: str
    reads: Sequence[fx.Node]
    otherwise: Sequence["_Statement"] = ()  # what runs if it gives None


def _statements(plan: Plan, steps: Mapping[fx.Node, Steps]) -> list[_Statement]:
    name, joins = plan.reading.code.name, {node: join for join in plan.joins for node in join.nodes}
    statements: list[_Statement] = []
    for node in plan.reading.graph.nodes:
        if node in steps:
            residual = next(iter(joins[node].addends), None)
            for step, source in steps[node]:
                reads = [source] if residual is None else [source, residual]
                statements.append(_Statement(node, f"{name(step)}({', '.join(map(name, reads))})", reads))
                residual = node
        elif node.op == "output":
            statements.append(_Statement(node, name(node.args[0]), node.all_input_nodes))
        elif node.op != "placeholder" and node not in joins:
            arguments = list(map(name, node.args))
            if node.op == "call_method":
                callee = arguments.pop(0) + ("" if node.target == "__call__" else f".{node.target}")
            else:
                callee = name(node.target if layer_of(node) is None else layer_of(node))
            arguments += (f"{key}={name(value)}" for key, value in node.kwargs.items())
            statements.append(_Statement(node, f"{callee}({', '.join(arguments)})", node.all_input_nodes))
        for one in (one for one in plan.passes if one.nodes[-1] is node):
            own = [statement for statement in statements if statement.node in one.nodes]
            reads = [read for statement in own for read in statement.reads if read not in one.nodes]
            statements = [statement for statement in statements if statement.node not in one.nodes]
            call = f"{name(one.function)}({', '.join(map(name, one.arguments))})"
            statements.append(_Statement(node, call, reads, own))
    return statements


def _lines(statements: Sequence[_Statement], kept: Sequence[fx.Node] = ()) -> Iterator[str]:
    """The body of a program. It lets go of each value after its last use, unless that is `kept`."""
    last = {one: index for index, statement in enumerate(statements) for one in statement.reads}
    for index, (node, code, reads, otherwise) in enumerate(statements):
        if node.op == "output":
            yield f"return {code}"
            return
        yield f"{node.name} = {code}"
        if otherwise:
            yield f"if {node.name} is None:"
            yield from (f"    {line}" for line in _lines(otherwise, reads))
        if done := [one.name for one in dict.fromkeys(reads) if last[one] == index and one not in (node, *kept)]:
            yield f"del {', '.join(done)}"


def _has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_backward_pre_hooks
        or torch_module._global_backward_hooks
    )


def versions_of(tensors: Any) -> tuple[tuple[int, int], ...]:
    return tuple((one.data_ptr(), 0 if one.is_inference() else one._version) for one in tensors)
