"""A function from inputs to decisions, as a traced program and as the bytes of a file."""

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

from ucl_fast.deploy.plain import PlainOperators, wide
from ucl_fast.detectors.core.models import evaluating

OUTPUTS = ("labels", "scores", "is_novel")
METADATA = "metadata.json"
OPSET = 18
_MOST_BYTES = (1 << 31) - (1 << 20)  # of a protobuf message, with room for the graph

Runner: TypeAlias = Callable[[Tensor], Sequence[Tensor]]


@dataclass(frozen=True)
class Graph:
    """What a file computes."""

    compute: Callable[[Tensor], tuple[Tensor, Tensor]]
    """From a batch of inputs to their labels and scores."""
    threshold: float
    modules: list[nn.Module]
    """Those whose weights it reads."""
    example: Tensor
    """At least one input."""
    free_axes: dict[int, str] = field(default_factory=dict)
    """Those after the first that may have any length, with their names."""
    margin: float = 0.0
    """A score is novel if it is above the threshold by more than this."""


class _Decider(nn.Module):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.compute, self.threshold = graph.compute, graph.threshold + graph.margin
        self.parts = nn.ModuleList(graph.modules)

    def forward(self, inputs: Tensor) -> dict[str, Tensor]:
        with PlainOperators():
            labels, scores = self.compute(inputs)
        is_novel = ~(scores.double() <= wide(self.threshold))
        return dict(zip(OUTPUTS, (labels, scores, is_novel), strict=True))


@contextlib.contextmanager
def _refusing(what: str) -> Iterator[None]:
    """The exporters raise errors of many kinds, pages long, and warn of their own insides."""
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
        raise ValueError(f"{what} ({type(cause).__name__}: {reason})") from error


def traced(graph: Graph) -> ExportedProgram:
    """A program for the CPU, with none of our operators and nothing of this machine."""
    decider = _Decider(graph)
    example = torch.cat([graph.example[:1]] * 2).contiguous()  # one row would fix the batch at 1
    axes = {0: Dim.DYNAMIC} | dict.fromkeys(graph.free_axes, Dim.DYNAMIC)
    what = (
        "cannot export: the model or the detector does something that torch.export cannot follow, "
        "such as a gradient, NumPy, a branch on a value or a loop over the rows"
    )
    with _refusing(what), torch.no_grad(), evaluating(decider):
        program = torch.export.export(decider, (example,), dynamic_shapes=(axes,), strict=False)
        if not example.is_cpu:
            program = move_to_device_pass(program, "cpu")
    program.example_inputs = None
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


class Program:
    """A `torch.export` archive."""

    def write(self, graph: Graph, metadata: dict[str, Any]) -> bytes:
        program, file = traced(graph), io.BytesIO()
        with _refusing("torch.export cannot save the program"):
            torch.export.save(program, file, extra_files={METADATA: json.dumps(metadata)})
        return file.getvalue()

    def open(self, content: bytes) -> Runner:
        with _refusing("torch.export cannot load the program that it saved"):
            module = torch.export.load(io.BytesIO(content)).module()

        def run(inputs: Tensor) -> list[Tensor]:
            with _refusing("the exported program fails"), torch.no_grad():
                outputs = module(inputs.cpu().contiguous())
            return [outputs[name] for name in OUTPUTS]

        return run


class Onnx:
    """An ONNX model, with its weights inside."""

    def __init__(self) -> None:
        try:
            importlib.import_module("onnxscript")
            self._runtime = importlib.import_module("onnxruntime")
        except ImportError as error:
            raise ImportError(
                f"ONNX needs {error.name}; install it with: pip install 'ucl-fast[onnx]'"
            ) from None

    def write(self, graph: Graph, metadata: dict[str, Any]) -> bytes:
        program = traced(graph)
        weights = [*program.state_dict.values(), *program.constants.values()]
        if (size := sum({w.data_ptr(): w.nbytes for w in weights}.values())) > _MOST_BYTES:
            raise ValueError(
                f"the weights take {size / 2**30:.1f} GiB, and one ONNX file holds 2; write a .pt2"
            )
        with _refusing("ONNX cannot express the model or the detector; a .pt2 file may"):
            made: Any = torch.onnx.export(
                program, input_names=["inputs"], output_names=OUTPUTS, opset_version=OPSET,
                dynamic_shapes=({0: "n", **graph.free_axes},), verbose=False,
            )  # fmt: skip
        model = made.model
        for part in (model.graph, *model.graph.all_nodes()):
            part.metadata_props.clear()  # which are a diary of the tracing
        model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
        content: bytes = made.model_proto.SerializeToString()
        return content

    def open(self, content: bytes) -> Runner:
        options = self._runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        what = "ONNX Runtime cannot run the model or the detector; a .pt2 file may serve"
        with _refusing(what):
            session = self._runtime.InferenceSession(content, options, ["CPUExecutionProvider"])

        def run(inputs: Tensor) -> list[Tensor]:
            with _refusing(what):
                outputs = session.run(OUTPUTS, {"inputs": inputs.contiguous().numpy(force=True)})
            return [*map(torch.from_numpy, outputs)]

        return run


FORMATS: dict[str, type[Onnx | Program]] = {".onnx": Onnx, ".pt2": Program}
