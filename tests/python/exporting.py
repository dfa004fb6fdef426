"""The ways to export a model with dynamic sizes, each of which gives back a function of tensors."""

import io
import warnings

import chanwise.torch as cw
import onnx
import onnxruntime
import pytest
import torch
from torch.export import Dim


def operators_in(program):
    graphs = [one.graph for one in program.graph_module.modules() if isinstance(one, torch.fx.GraphModule)]
    return [str(node.target) for graph in graphs for node in graph.nodes if node.op == "call_function"]


def exported(model, inputs, axes=(0,)):
    return torch.export.export(model, inputs, dynamic_shapes=[dict.fromkeys(axes, Dim.DYNAMIC)] * len(inputs))


def decomposed(model, inputs, axes=(0,)):
    program = exported(model, inputs, axes).run_decompositions()
    assert not [name for name in operators_in(program) if "chanwise" in name or "functionalized" in name]
    return program.module()


class Runtime:
    """An ONNX model in ONNX Runtime, and the result of `run_decompositions` that it was made from."""

    def __init__(self, model, program=None):
        self.program = program
        onnx.checker.check_model(model)
        assert {node.domain for node in model.graph.node} <= {""}
        self.model, self.operators = model, [node.op_type for node in model.graph.node]
        self.session = self._session()

    def _session(self, optimised_path=""):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.optimized_model_filepath = str(optimised_path)
        options.add_session_config_entry("session.x64quantprecision", "1")  # for a CPU without VNNI
        return onnxruntime.InferenceSession(self.model.SerializeToString(), options, ["CPUExecutionProvider"])

    def kernels(self, folder):
        """The operators that it runs, after its own optimisations."""
        self._session(folder / "optimised.onnx")
        return [node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node]

    def __call__(self, *inputs):
        feed = {slot.name: one.numpy() for slot, one in zip(self.session.get_inputs(), inputs, strict=True)}
        results = list(map(torch.from_numpy, self.session.run(None, feed)))
        return results[0] if len(results) == 1 else results


def in_onnx(model, inputs, axes=(0,)):
    shapes = [dict.fromkeys(axes, Dim.DYNAMIC)] * len(inputs)
    result = torch.onnx.export(model, inputs, dynamic_shapes=shapes, verbose=False)
    return Runtime(result.model_proto, result.exported_program)


def in_legacy_onnx(model, inputs, axes=(0,)):
    names, file = [f"input_{index}" for index in range(len(inputs))], io.BytesIO()
    dynamic = {name: {axis: f"axis_{axis}" for axis in axes} for name in names}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        torch.onnx.export(
            model, inputs, file, dynamo=False, input_names=names, output_names=["y"], dynamic_axes=dynamic
        )
    return Runtime(onnx.load_from_string(file.getvalue()))


EXPORTERS = {"onnx": in_onnx, "legacy_onnx": in_legacy_onnx}
either_exporter = pytest.mark.parametrize("export", EXPORTERS.values(), ids=EXPORTERS.keys())


def calibrated(model, batch, **options):
    prepared = cw.prepare_qat(model, **options).eval()
    with cw.quantization.calibrating(prepared):
        prepared(batch)
    return prepared


def relative_error(found, expected):
    assert found.shape == expected.shape
    return ((found - expected).norm() / expected.norm()).item()
