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
from ucl_fast.deploy import of_detector, of_learner
from ucl_fast.deploy.checking import Plan, compare, margin
from ucl_fast.deploy.graphs import FORMATS
from ucl_fast.detectors.core.calibration import Calibrated
from ucl_fast.learner.learner import Learner
from ucl_fast.ops.devices import no_autocast
from ucl_fast.store.files import write_whole


class Exported(NamedTuple):
    """What `export` wrote, and how it was checked."""

    metadata: dict[str, Any]
    """As in the file."""
    n_checked: int
    """The rows on which the file was compared with the library."""
    n_borderline: int
    """Those of them, on the threshold or between two classes, that rounding decided otherwise."""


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
    """Writes one file, from a batch of inputs to `labels`, `scores` and `is_novel`.

    It runs without this package. It is written only if it decides as the library does, on a
    learner's held-out rows and on `inputs`.

    Args:
        decider: A learner, or what `calibrate` returned.
        path: An .onnx file, or a .pt2 file for `torch.export.load`. One that exists is replaced.
        inputs: More to check the file on. A calibrated detector needs some, and takes their shape.
        accept: For a learner, as in `decide`.
        floats: A learner's file takes float32 (n, c, h, w) in [0, 1], scaled and cropped already,
            in place of uint8 (n, h, w, c).
        names: For a calibrated detector, the name of each logit.
        head: For a calibrated detector that reads features, gives the logits that the labels come
            from. The default is the detector's own; with none, each label is -1.
    """
    out = Path(path).expanduser()
    if out.suffix.lower() not in FORMATS or out.is_dir() or not out.parent.is_dir():
        raise ValueError(
            f"cannot write {out}; expected an .onnx or .pt2 file in a folder that exists"
        )
    kind = FORMATS[out.suffix.lower()]()
    device = decider.device if isinstance(decider, Learner) else torch.device("cpu")
    with no_autocast(device), torch.inference_mode(False), torch.no_grad():
        plan = _plan(decider, inputs, accept, floats, names, head)
        graph = plan.graph
        if not math.isfinite(graph.threshold):
            raise ValueError(f"the threshold is {graph.threshold}; expected a finite number")
        graph = replace(graph, margin=margin(graph.threshold, plan.known_scores))
        shape = [graph.free_axes.get(i, size) for i, size in enumerate(graph.example.shape)]
        dtype = str(graph.example.dtype).removeprefix("torch.")
        metadata = {"format": 1, "input": {"dtype": dtype, "shape": ["n", *shape[1:]]}}
        metadata |= {
            "threshold": graph.threshold,
            "threshold_margin": graph.margin,
            **plan.metadata,
        }
        content = kind.write(graph, metadata)
        counts = [compare(kind.open(content), graph, plan.cases, plan.known_scores)]
        if plan.tail:
            run = kind.open(kind.write(replace(plan.tail[0], margin=graph.margin), {}))
            counts.append(compare(run, *plan.tail, plan.known_scores))
    write_whole(out, content, unlocked=True)
    return Exported(metadata, *map(sum, zip(*counts, strict=True)))


def _plan(
    decider: Any, inputs: Any, accept: float | None, floats: bool, names: Any, head: Any
) -> Plan:
    if isinstance(decider, Learner):
        if names is not None or head is not None:
            raise ValueError("names and head are for a calibrated detector; a learner has its own")
        source = None if inputs is None else open_source(inputs)
        if source is not None and len(source) == 0:
            raise ValueError("inputs is empty; expected at least one row, or None")
        return of_learner.plan(decider, source, 0.95 if accept is None else accept, floats)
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
    return of_detector.plan(decider, inputs, names, head)
