"""Writes a learner or a calibrated detector as one file, after checking it."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ucl_fast.data.open import open_source
from ucl_fast.deploy.checking import Plan, compare, threshold_margin
from ucl_fast.deploy.detector_plan import plan_detector
from ucl_fast.deploy.graphs import FORMATS
from ucl_fast.deploy.learner_plan import plan_learner
from ucl_fast.detectors.core.calibration import Calibrated
from ucl_fast.learner.learner import Learner
from ucl_fast.ops.devices import no_autocast
from ucl_fast.store import documents
from ucl_fast.store.safe_files import write_atomically


class Exported(NamedTuple):
    """Reports what `export` wrote, and how it was checked."""

    metadata: dict[str, Any]
    """This is the metadata that the file holds, such as its input, names and threshold."""
    n_checked: int
    """This is the number of rows on which the file was compared with the library."""
    n_borderline: int
    """This counts those rows that rounding moved across the threshold or a class boundary."""


def export(
    decider: Learner | Calibrated,
    path: str | os.PathLike[str],
    *,
    inputs: Any = None,
    accept: float | None = None,
    floats: bool = False,
    names: Sequence[str] | None = None,
    head: Callable[[Tensor], Tensor] | None = None,
) -> Exported:
    """Writes one file that maps a batch of inputs to `labels`, `scores` and `is_novel`.

    The file runs without this package, on a batch of any size. It is written only if it decides as
    the library does, on a learner's held-out rows and on `inputs`. A score may differ by 1% of the
    known scores' spread plus its distance from their median, or by 5% if the library ran on a GPU.
    A label may differ only where the two best logits are as close.

    ONNX files use opset 18 and float64, hold at most 2 GiB of weights, and are tested only in ONNX
    Runtime. The file of a detector that searches neighbours holds the known rows' features.

    Args:
        decider: A learner, or what `calibrate` returned.
        path: An .onnx file, or a .pt2 file for `torch.export.load`. One that exists is replaced.
        inputs: More inputs to check the file on. A calibrated detector needs some, and so does a
            learner around your own classifier of images. The file then takes their shape.
        accept: For a learner, the share of known inputs to accept, as in `decide`. None means 0.95.
        floats: Makes a learner's file take float32 (n, c, h, w) in [0, 1], scaled and cropped
            already, in place of uint8 (n, h, w, c).
        names: For a calibrated detector, the name of each logit.
        head: For a calibrated detector that reads features, the layers that give the logits from
            which the labels come. The default is the detector's own. With none, each label is -1.

    Returns:
        The file's metadata, and the counts from the check.

    Raises:
        ImportError: The path is an .onnx file, and the `onnx` extra is not installed.
        TypeError: `decider` is neither a learner nor a calibrated detector, or `names` is not text.
        ValueError: An argument does not suit `decider`, there is no threshold, the detector takes
            gradients as ODIN does, `torch.export` cannot trace the model, or the check fails.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> known = torch.randn(40, 3)
        >>> guard = uf.calibrate(uf.detectors.MaxLogit(torch.nn.Linear(3, 2)), known)
        >>> uf.export(guard, "guard.pt2", inputs=known).n_checked
        40
        >>> list(torch.export.load("guard.pt2").module()(known))
        ['labels', 'scores', 'is_novel']
    """
    out = Path(path).expanduser()
    if out.suffix.lower() not in FORMATS or out.is_dir() or not out.parent.is_dir():
        raise ValueError(
            f"cannot write {out}; expected an .onnx or .pt2 file in a folder that exists"
        )
    file_format = FORMATS[out.suffix.lower()]()
    device = decider.device if isinstance(decider, Learner) else torch.device("cpu")
    with no_autocast(device), torch.inference_mode(False), torch.no_grad():
        plan = _make_plan(decider, inputs, accept, floats, names, head)
        graph = plan.graph
        if not math.isfinite(graph.threshold):
            raise ValueError(f"the threshold is {graph.threshold}; expected a finite number")
        graph = replace(graph, margin=threshold_margin(graph.threshold, plan.known_scores))
        shape = [graph.free_axes.get(i, size) for i, size in enumerate(graph.example.shape)]
        dtype = str(graph.example.dtype).removeprefix("torch.")
        metadata = {
            "format": documents.FORMATS["export"],
            "input": {"dtype": dtype, "shape": ["n", *shape[1:]]},
            "threshold": graph.threshold,
            "threshold_margin": graph.margin,
            **plan.metadata,
        }
        content = file_format.write(graph, metadata)
        counts = [compare(file_format.open(content), graph, plan.cases, plan.known_scores)]
        if plan.after_backbone:
            part, cases = plan.after_backbone
            run = file_format.open(file_format.write(replace(part, margin=graph.margin), {}))
            counts.append(compare(run, part, cases, plan.known_scores))
    write_atomically(out, content, unlocked=True)
    n_checked, n_borderline = map(sum, zip(*counts, strict=True))
    return Exported(metadata, n_checked, n_borderline)


def _make_plan(
    decider: Any, inputs: Any, accept: float | None, floats: bool, names: Any, head: Any
) -> Plan:
    """Checks that the options suit the decider, and returns its plan."""
    if isinstance(decider, Learner):
        if names is not None or head is not None:
            raise ValueError("names and head are for a calibrated detector; a learner has its own")
        source = None if inputs is None else open_source(inputs)
        if source is not None and len(source) == 0:
            raise ValueError("inputs is empty; expected at least one row, or None")
        return plan_learner(decider, source, 0.95 if accept is None else accept, floats)
    if not isinstance(decider, Calibrated):
        raise TypeError(
            f"decider is a {type(decider).__name__}; expected a Learner, or a detector with a "
            "threshold, from calibrate(detector, known)"
        )
    if accept is not None or floats:
        raise ValueError(
            "accept and floats are for a learner; a calibrated detector keeps its threshold, and "
            "takes its model's inputs"
        )
    if names is not None:
        if isinstance(names, str) or not all(isinstance(name, str) for name in names):
            raise TypeError("names is not a list of text; expected one name for each logit")
        names = [*map(str, names)]
    return plan_detector(decider, inputs, names, head)
