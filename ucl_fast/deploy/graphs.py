"""Traces a function from inputs to decisions, and serialises it as a .pt2 or an ONNX file."""

import contextlib
import importlib
import io
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.export.passes import move_to_device_pass

from ucl_fast.deploy.plain_operators import PlainOperators, float64_constant
from ucl_fast.detectors.core.models import evaluating

OUTPUTS = ("labels", "scores", "is_novel")
METADATA = "metadata.json"
OPSET = 18
_MAX_BYTES = (1 << 31) - (1 << 20)  # This is protobuf's limit, less room for the graph.

Runner: TypeAlias = Callable[[Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class Graph:
    """Describes what a file computes."""

    compute: Callable[[Tensor], tuple[Tensor, Tensor]]
    """This maps a batch of inputs to their labels and scores."""
    threshold: float
    modules: list[nn.Module]
    """These are the modules whose weights `compute` reads."""
    example: Tensor
    """This is a batch of at least one input, to trace with."""
    free_axes: dict[int, str] = field(default_factory=dict)
    """This names the axes, other than the batch's, that may have any length."""
    margin: float = 0.0
    """A score is novel if it is above the threshold by more than this."""


class _Decider(nn.Module):
    """Wraps a graph as a module that also applies the threshold."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.compute, self.threshold = graph.compute, graph.threshold + graph.margin
        self.parts = nn.ModuleList(graph.modules)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        with PlainOperators():
            labels, scores = self.compute(inputs)
        is_novel = ~(scores.double() <= float64_constant(self.threshold))
        return dict(zip(OUTPUTS, (labels, scores, is_novel), strict=True))


@contextlib.contextmanager
def _short_errors(summary: str) -> Iterator[None]:
    """Turns an exporter's error into a short ValueError, and hides the exporter's warnings.

    Their errors are of many kinds and pages long, and their warnings concern their own internals.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except MemoryError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = " ".join(str(cause).strip().splitlines()[:2])[:400]
        raise ValueError(f"{summary} ({type(cause).__name__}: {reason})") from error


def trace(graph: Graph) -> ExportedProgram:
    """Returns the graph as a CPU program with none of our operators and no local paths."""
    decider = _Decider(graph)
    # An example of one row would fix the batch size at 1.
    example = torch.cat([graph.example[:1]] * 2).contiguous()
    axes = {0: Dim.DYNAMIC} | dict.fromkeys(graph.free_axes, Dim.DYNAMIC)
    summary = (
        "cannot export: the model or the detector does something that torch.export cannot follow, "
        "such as a gradient, NumPy, a branch on a value or a loop over the rows"
    )
    with _short_errors(summary), torch.no_grad(), evaluating(decider):
        program = torch.export.export(decider, (example,), dynamic_shapes=(axes,), strict=False)
        if not example.is_cpu:
            program = move_to_device_pass(program, "cpu")
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


class TorchFormat:
    """Writes and runs a `torch.export` archive."""

    def write(self, graph: Graph, metadata: dict[str, Any]) -> bytes:
        """Returns the bytes of the file."""
        program, file = trace(graph), io.BytesIO()
        with _short_errors("torch.export cannot save the program"):
            torch.export.save(program, file, extra_files={METADATA: json.dumps(metadata)})
        return file.getvalue()

    def open(self, content: bytes) -> Runner:
        """Returns a function that runs the file with these bytes."""
        with _short_errors("torch.export cannot load the program that it saved"):
            module = torch.export.load(io.BytesIO(content)).module()

        def run(inputs: Tensor) -> list[Tensor]:
            with _short_errors("the exported program fails"), torch.no_grad():
                outputs = module(inputs.cpu().contiguous())
            return [outputs[name] for name in OUTPUTS]

        return run


class OnnxFormat:
    """Writes and runs an ONNX model that holds its own weights."""

    def __init__(self) -> None:
        try:
            importlib.import_module("onnxscript")
            self._runtime = importlib.import_module("onnxruntime")
        except ImportError as error:
            raise ImportError(
                f"ONNX needs {error.name}; install it with: pip install 'ucl-fast[onnx]'"
            ) from None

    def write(self, graph: Graph, metadata: dict[str, Any]) -> bytes:
        """Returns the bytes of the file."""
        program = trace(graph)
        weights = [*program.state_dict.values(), *program.constants.values()]
        if (size := sum({w.data_ptr(): w.nbytes for w in weights}.values())) > _MAX_BYTES:
            raise ValueError(
                f"the weights take {size / 2**30:.1f} GiB, and one ONNX file holds 2; write a .pt2"
            )
        with _short_errors("ONNX cannot express the model or the detector; a .pt2 file may"):
            exported: Any = torch.onnx.export(
                program,
                input_names=["inputs"],
                output_names=OUTPUTS,
                opset_version=OPSET,
                dynamic_shapes=({0: "n", **graph.free_axes},),
                verbose=False,
            )
        model = exported.model
        for part in (model.graph, *model.graph.all_nodes()):
            part.metadata_props.clear()  # These hold stack traces from the tracing.
        model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
        content: bytes = exported.model_proto.SerializeToString()
        return content

    def open(self, content: bytes) -> Runner:
        """Returns a function that runs the file with these bytes in ONNX Runtime."""
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        summary = "ONNX Runtime cannot run the model or the detector; a .pt2 file may serve"
        with _short_errors(summary):
            session = self._runtime.InferenceSession(content, options, ["CPUExecutionProvider"])

        def run(inputs: Tensor) -> list[Tensor]:
            with _short_errors(summary):
                outputs = session.run(OUTPUTS, {"inputs": inputs.contiguous().numpy(force=True)})
            return [*map(torch.from_numpy, outputs)]

        return run


FORMATS: dict[str, type[OnnxFormat | TorchFormat]] = {".onnx": OnnxFormat, ".pt2": TorchFormat}
