"""Plans the export of a calibrated detector."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ucl_fast.data.open import labelled_batches
from ucl_fast.deploy.checking import Case, Plan, find_ties
from ucl_fast.deploy.graphs import Graph
from ucl_fast.detectors.adascale import AdaSCALE
from ucl_fast.detectors.core.calibration import Calibrated
from ucl_fast.detectors.core.feature_maps import FeatureMapsDetector, apply_head
from ucl_fast.detectors.core.models import Model, call_model, device_of, owner_of
from ucl_fast.detectors.core.pooling import pool_features
from ucl_fast.detectors.odin import ODIN
from ucl_fast.ops.inputs import as_tensor


def refuse_gradients(detector: Any) -> None:
    """Raises a ValueError if the detector takes a gradient, which a file cannot do."""
    class_names = [cls.__name__ for cls in type(detector).__mro__]
    if isinstance(detector, ODIN | AdaSCALE) or "GradientDetector" in class_names:
        raise ValueError(
            f"cannot export {class_names[0]}: it takes a gradient for each input, and a file "
            "has only the forward pass; choose a detector that reads logits or features"
        )


def mask_bad_rows(scores: Tensor, is_bad: Tensor) -> Tensor:
    """Sets the score of each row with a bad value to NaN.

    ONNX Runtime's maxima and sorts skip a NaN, so it would not reach the score by itself.
    """
    counts = is_bad.float().sum(1) if is_bad.ndim == scores.ndim + 1 else is_bad.flatten(1).sum(1)
    return scores.masked_fill(counts > 0, torch.nan)


def plan_detector(
    guard: Calibrated, inputs: Any, names: Sequence[str] | None, head: Model | None
) -> Plan:
    """Returns the graph and metadata of a calibrated detector, and check cases from `inputs`."""
    detector: Any = guard.detector
    refuse_gradients(detector)
    if len(guard.known_scores) == 0:
        raise ValueError("this module is not calibrated; use calibrate or load_state_dict")
    if inputs is None:
        raise ValueError(
            "inputs is None; a calibrated detector keeps none, so give some to trace and check "
            "the file with, such as those that it was calibrated on"
        )
    reads_logits = hasattr(detector, "predict_logits")
    reads_features = not reads_logits and hasattr(detector, "predict_features")
    if head is not None and not reads_features:
        raise ValueError(f"head is for a detector that reads features, not {_name(detector)}")
    model = getattr(detector, "model", getattr(detector, "encoder", None))
    last_layer = getattr(detector, "head", None) if head is None else head

    def outputs(x: Tensor) -> tuple[Tensor | None, Tensor]:
        """Returns the logits, if there are any, and the scores."""
        if not reads_logits and not reads_features:
            return None, mask_bad_rows(detector(x), x.isnan())
        z = x if model is None else call_model(model, x)
        if reads_logits:
            return z, mask_bad_rows(detector.predict_logits(z), z.isnan())
        takes_maps = isinstance(detector, FeatureMapsDetector)
        rows = z if takes_maps else pool_features(z, getattr(detector, "channel_axis", None))
        # The last layer gets a copy, since it may work in place.
        logits = None if last_layer is None else apply_head(last_layer, rows.clone())
        return logits, mask_bad_rows(detector.predict_features(z), z.isnan())

    def labels_of(logits: Tensor | None, scores: Tensor) -> Tensor:
        if logits is None:
            return torch.full_like(scores, -1, dtype=torch.int64)
        return logits.argmax(1)

    def compute(x: Tensor) -> tuple[Tensor, Tensor]:
        logits, scores = outputs(x)
        return labels_of(logits, scores), scores

    cases, n_classes = [], 0
    for batch, _ in labelled_batches(inputs, needs_labels=False):
        x = as_tensor(batch, "inputs").detach()
        x = x.to(device_of(model) or getattr(detector, "device", None) or x.device)
        if len(x) == 0:
            continue
        with torch.no_grad():
            scores, logits = guard(x).score, outputs(x)[0]
        n_classes = 0 if logits is None else logits.shape[1]
        is_tied = torch.tensor(False) if logits is None else find_ties(logits)
        cases.append(Case(x, labels_of(logits, scores), scores, is_tied))
    if not cases:
        raise ValueError("inputs is empty; expected at least one row")
    if names is not None and len(names) != n_classes:
        raise ValueError(
            f"names has {len(names)} entries; expected one for each of {n_classes} logits"
        )
    modules = [owner for owner in map(owner_of, (detector, model, last_layer)) if owner is not None]
    metadata = {
        "classes": [*range(n_classes)],
        "names": {str(number): name for number, name in enumerate(names or ())},
        "detector": _name(detector),
        "preprocessing": {"steps": ["Give the inputs as they were given to calibrate."]},
    }
    graph = Graph(
        compute=compute, threshold=float(guard.threshold), modules=modules, example=cases[0].inputs
    )
    return Plan(graph=graph, metadata=metadata, known_scores=guard.known_scores, cases=cases)


def _name(detector: Any) -> str:
    return str(getattr(detector, "__name__", type(detector).__name__))
