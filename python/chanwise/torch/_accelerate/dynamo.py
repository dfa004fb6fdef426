"""Has Dynamo turn one call of a module's `forward` into a graph and its guards.

It uses only Dynamo's tracer, and not the frame hook of `torch.compile`. So no code of the user's is marked, cached or
run, a failure leaves nothing behind, and the recompile limits and stances of the user's own `torch.compile` are apart.
"""

import builtins
import contextlib
import functools
import gc
import inspect
import logging
import os
import threading
import types
import warnings
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo import convert_frame, mark_static_address, pgo, utils
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, ConstDictVariable, UserDefinedObjectVariable
from torch._dynamo.variables import torch as torch_variables
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, CompileId, compile_context

from chanwise.torch._accelerate.departures import OURS, cause_of, departures_of
from chanwise.torch._accelerate.graphs import Graph, Refusal
from chanwise.torch._accelerate.guards import Facts, Guards
from chanwise.torch._accelerate.kernels import compile_kernels
from chanwise.torch._accelerate.rules import rewrite
from chanwise.torch._accelerate.surroundings import modules_of

compile_lock = convert_frame.compile_lock
_call_function = InstructionTranslatorBase.call_function
_look_up = ConstDictVariable.getitem_const_raise_exception_if_absent

_SETTINGS = {
    # Where Dynamo's default departs from eager mode.
    "rewrite_assert_with_torch_assert": False,
    "trace_numpy": False,
    "enable_dynamo_decompositions": False,
    "capture_autograd_function": False,
    "capture_func_transforms": False,
    "capture_profiler_record_function": True,
    "do_not_emit_runtime_asserts": True,
    "specialize_float": True,
    "replay_side_effects": True,
    # Guards that it would leave out.
    "guard_nn_modules": True,
    "skip_nnmodule_hook_guards": False,
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    # What the user may have set for their own compiles.
    "assume_static_by_default": True,
    "automatic_dynamic_shapes": True,
    "automatic_dynamic_shapes_mark_as": "dynamic",
    "verify_correctness": False,
    "compiled_autograd": False,
    "reorderable_logging_functions": set(),
    "ignore_logging_functions": set(),
    "side_effect_replay_policy": "silent",
}


def _forward(module: Any, args: Any, kwargs: Any) -> Any:
    return module.forward(*args, **kwargs)


def capture(scope: dict[str, Any], sizes: dict[Any, Any]) -> Graph | Refusal:
    """The caller holds `compile_lock`. `sizes` is for Dynamo's notes on this module's earlier calls."""
    if torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return Refusal("Dynamo is switched off", holds_for_children=True)
    with _leaving_no_garbage():
        try:
            facts = Facts(scope["module"])
            with _quietly(), _as_in_eager_mode(facts), _remembering(sizes), _into_fsdp(scope["module"]):
                return _capture(scope, facts)
        except Exception as error:
            return Refusal(cause_of(error))


def _capture(scope: dict[str, Any], facts: Facts) -> Graph | Refusal:
    graphs: list[fx.GraphModule] = []
    departures: list[str] = []
    names = {"__name__": __name__, "__builtins__": vars(builtins)}

    def backend(graph: fx.GraphModule, examples: list[Any]) -> Any:
        graphs.append(graph)
        departures.extend(departures_of(InstructionTranslator.current_tx().output, graph, examples))
        return _forward  # only its name is kept

    code = _forward.__code__
    traced = convert_frame.compile_frame(code, names, dict(scope), vars(builtins), (), backend, True, set())  # type: ignore[arg-type]
    output: Any = traced.tracer_output.output_graph
    if departures:
        return Refusal(departures[0])
    if not graphs or not (decisions := rewrite(graphs[0], inductor=False)):
        return Refusal("it has nothing to fuse", nothing_to_fuse=True)

    (graph,) = graphs
    checks = Guards(code, output, scope["module"], facts)
    with contextlib.suppress(Exception):  # each kernel would then be compiled when it is first needed
        compile_kernels(graph)
    convert_frame._clear_fake_mode_weakrefs(output._old_fake_mode)  # `swap_tensors` refuses a tensor that has any
    graph.recompile()
    run = types.FunctionType(traced.bytecode, names | {graph.meta["backend_id"]: _bare(graph)})
    return Graph(checks, run, decisions)


def _bare(graph: fx.GraphModule) -> Any:
    """The graph's code, without the example values and all of the tracer that they refer to."""
    constants = {node.target: getattr(graph, str(node.target)) for node in graph.graph.find_nodes(op="get_attr")}
    function: Any = graph.forward
    return types.MethodType(function.__func__, types.SimpleNamespace(**constants))


class _TracingStates(dict[Any, Any]):
    """Answers `is_compiling()` and its like. A model must take its eager path, so only we and `nn.Module` hear yes."""

    def __getitem__(self, function: Any) -> Any:
        asker = InstructionTranslator.current_tx().output.current_tx.f_code.co_filename
        return super().__getitem__(function) and (asker.startswith(OURS) or asker == torch.nn.modules.module.__file__)


@contextlib.contextmanager
def _as_in_eager_mode(facts: Facts) -> Iterator[None]:
    config = torch._dynamo.config
    states = _TracingStates(torch_variables.tracing_state_functions())
    with (
        config.patch({name: value for name, value in _SETTINGS.items() if hasattr(config, name)}),
        mock.patch.object(torch_variables, "tracing_state_functions", lambda: states),
        mock.patch.object(UserDefinedObjectVariable, "_supported_random_functions", staticmethod(set)),
        mock.patch.object(InstructionTranslatorBase, "call_function", functools.partialmethod(_call_or_note, facts)),
        mock.patch.object(ConstDictVariable, _look_up.__name__, _guarded_look_up),
        # Its wrapper restores every random generator, which starts CUDA and would rewind other threads' draws.
        mock.patch.object(convert_frame, "trace_frame", _isolated(inspect.unwrap(convert_frame.trace_frame))),
        compile_context(CompileContext(CompileId(frame_id=0, frame_compile_id=0))),
        utils.get_metrics_context(),
        utils.dynamo_timed("chanwise.accelerate"),
        utils._disable_saved_tensors_hooks_during_tracing(),
    ):
        yield


def _call_or_note(tracer: Any, facts: Facts, function: Any, args: Any, kwargs: Any) -> None:
    """Eager paths, above all in transformers, make two calls that Dynamo refuses. The graph makes them as they are."""
    facts.note_call(function.realize())
    fields = vars(function.realize())
    logger, name = getattr(fields.get("obj"), "value", None), fields.get("name") or fields.get("method_name")
    if isinstance(logger, logging.Logger) and name in ("warning_once", "info_once"):
        real = getattr(logger, name)
    elif (real := fields.get("fn", fields.get("value"))) is not mark_static_address:
        _call_function(tracer, function, args, kwargs)
        return

    def note(*args: Any, **kwargs: Any) -> None:
        real(*args, **kwargs)

    tracer.output.create_proxy("call_function", note, *utils.proxy_args_kwargs(args, kwargs))
    tracer.push(ConstantVariable.create(None))


def _guarded_look_up(table: Any, tracer: Any, key: Any) -> Any:
    """Dynamo does not guard that a key is missing, though code may catch the KeyError, as `os.environ.get` does."""
    if key not in table:
        table.install_dict_contains_guard(tracer, [key])
    return _look_up(table, tracer, key)


def _isolated(trace: Any) -> Any:
    def isolated(*args: Any, **kwargs: Any) -> Any:
        with (
            torch._C._PreserveDispatchKeyGuard(),
            utils.maybe_disable_inference_mode(),
            utils.maybe_disable_inference_mode_for_fake_prop(),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            torch_function_mode_stack_state_mgr,
        ):
            return trace(*args, **kwargs)

    return isolated


@contextlib.contextmanager
def _remembering(sizes: dict[Any, Any]) -> Iterator[None]:
    """Dynamo keeps by code object which sizes have varied, and all modules share `_forward`."""
    states, key = pgo.get_code_state(), pgo.CodeId.make(_forward.__code__)
    states[key] = sizes.setdefault(key, pgo.CodeState())
    try:
        yield
    finally:
        states.pop(key, None)


@contextlib.contextmanager
def _into_fsdp(module: torch.nn.Module) -> Iterator[None]:
    """Dynamo refuses the views of a flat parameter by a flag that only it reads. With all guards on, they are safe."""
    with contextlib.ExitStack() as stack:
        for one in modules_of(module):
            if vars(one).get("_fsdp_use_orig_params") is False:
                stack.enter_context(mock.patch.object(one, "_fsdp_use_orig_params", True))
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """What the operators have to warn of, they say when they run. The logs that TORCH_LOGS asks for stay."""
    thread = threading.get_ident()

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.thread != thread or record.levelno < logging.WARNING

    names = [name for name in list(logging.root.manager.loggerDict) if name.partition(".")[0] == "torch"]
    with contextlib.ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for handler in {handler for name in names for handler in logging.getLogger(name).handlers}:
            handler.addFilter(is_wanted)
            stack.callback(handler.removeFilter, is_wanted)
        yield


@contextlib.contextmanager
def _leaving_no_garbage() -> Iterator[None]:
    """The tracer's cycles hold the call's tensors. Setting the older objects aside makes the collection quick."""
    if may_freeze := gc.get_freeze_count() == 0:
        gc.freeze()
    try:
        yield
    finally:
        gc.collect()
        if may_freeze:
            gc.unfreeze()
