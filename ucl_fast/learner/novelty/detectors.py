"""These functions look detectors up by name, and adapt any detector to a learner's model."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast import detectors
from ucl_fast.data.rows import Rows
from ucl_fast.detectors.core.features import FeaturesDetector
from ucl_fast.detectors.core.linear import linear_layer, recover_head
from ucl_fast.detectors.core.registry import NAMED_DETECTORS
from ucl_fast.models.heads import CosineHead, LinearHead
from ucl_fast.models.network import INFERENCE_BATCH, Network, Outputs
from ucl_fast.models.prototypes import PrototypeHead
from ucl_fast.ops.devices import has_float64
from ucl_fast.ops.inputs import row_blocks
from ucl_fast.training.ranks import ALONE, Ranks


def resolve_detector(detector: Any, device: torch.device | None = None) -> Any:
    """Returns a detector object as it is, or builds the one with this name.

    A named detector has no model, and scores in float64 unless `device` lacks that.
    """
    if not isinstance(detector, str):
        if isinstance(detector, type) or not callable(detector):
            raise TypeError(f"detector is {detector!r}; expected a name or a detector object")
        return detector
    if detector not in NAMED_DETECTORS:
        raise ValueError(
            f"detector is {detector!r}; expected one of {', '.join(sorted(NAMED_DETECTORS))}"
        )
    use_float64 = device is None or has_float64(device)
    return NAMED_DETECTORS[detector](None, dtype=torch.float64 if use_float64 else torch.float32)


@dataclass(frozen=True)
class Knowledge:
    """This holds what a detector may be fitted on: the reference rows, and facts about the head.

    The reference rows are the exemplars and the latest task's images.
    """

    features: Tensor
    labels: Tensor
    """These are the learner's own labels, as indices into the logits."""
    logits: Tensor | nn.Module
    """These are the rows' logits, or the head, which computes them a block at a time."""
    weight_norms: Tensor
    task_sizes: list[int]

    def logit_blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the rows' logits and labels, a block at a time."""
        for rows in row_blocks(len(self.labels), sum(self.task_sizes) // 16):
            with torch.no_grad():
                logits = (
                    self.logits[rows]
                    if isinstance(self.logits, Tensor)
                    else self.logits(self.features[rows])
                )
            yield logits, self.labels[rows]

    def all_logits(self) -> Tensor:
        return torch.cat([logits for logits, _ in self.logit_blocks()])

    @functools.cached_property
    def linear_head(self) -> nn.Linear:
        """Returns the last layer. Raises a ValueError with the reason if that is not linear."""
        head = self.logits
        if isinstance(head, nn.Linear):
            return head
        if type(head) is LinearHead:
            return linear_layer(head.weight, torch.cat(list(head.biases)))
        if isinstance(head, CosineHead | PrototypeHead):
            raise ValueError(f"a {type(head).__name__} is not linear")
        return recover_head(self.features, self.all_logits())


def reads_outputs(detector: Any, model: Network | None) -> bool:
    """Returns whether the detector can score this model's logits or features in place of images."""
    if hasattr(detector, "predict_logits"):
        return model is None or getattr(detector, "model", None) in (None, model)
    if hasattr(detector, "predict_features"):
        return model is None or getattr(detector, "encoder", None) in (None, model.encoder)
    return False


def rebind(detector: Any, old: Network, new: Network) -> Any:
    """Returns the detector, or a copy that has the new network's modules in place of the old's."""
    parts = {id(old): new, id(old.encoder): new.encoder, id(old.head): new.head}
    attributes = getattr(detector, "__dict__", {})
    if swapped := {name: parts[id(part)] for name, part in attributes.items() if id(part) in parts}:
        detector = copy.copy(detector)
        vars(detector).update(swapped)
    return detector


def reads_only_features(detector: Any) -> bool:
    """Returns whether the detector's scores are sure not to depend on the learner's head."""
    return isinstance(detector, FeaturesDetector) and not _reads_head(detector)


def _reads_head(detector: Any) -> bool:
    return hasattr(detector, "predict_logits") or getattr(detector, "needs_head", False)


def needs_direction_check(detector: Any) -> bool:
    """Returns whether a learner checks that the detector does not rank backwards before using it.

    That applies to this library's detectors that read the head, since they assume how it was
    trained. Those that are or were a method's default are exempt: they were chosen for our heads,
    and saved learners rely on them.
    """
    is_default = isinstance(detector, detectors.TaskConfidence | detectors.RelativeLogit)
    is_ours = type(detector).__module__.startswith("ucl_fast.")
    return _reads_head(detector) and is_ours and not is_default


def lacks_head(detector: Any) -> bool:
    """Returns whether the detector needs the last layer, and has neither it nor text embeddings."""
    given = (getattr(detector, name, None) for name in ("head", "text_embeddings"))
    return getattr(detector, "needs_head", False) and all(part is None for part in given)


def prepare_detector(
    detector: Any, knowledge: Knowledge, *, refit: bool
) -> Callable[[Outputs], Tensor]:
    """Returns the detector as a function of `Outputs`. If it needs fitting, a copy is fitted.

    Args:
        refit: Whether a detector that is fitted already is fitted again.
    """
    needs_fit = refit or not getattr(detector, "is_fitted", False)
    field = "logits" if hasattr(detector, "predict_logits") else "features"
    if lacks_head(detector):
        detector = _with_head(detector, knowledge)
    if isinstance(detector, detectors.TaskConfidence):
        detector = copy.copy(detector)
        detector.task_sizes, detector.weight_norms = knowledge.task_sizes, knowledge.weight_norms
    elif getattr(detector, "requires_fit", False) and needs_fit:
        if len(knowledge.labels) == 0:
            raise ValueError(
                "no rows are left to fit the detector on: memory is 0, and the latest task's "
                "classes were dropped; learn a task, or use a detector that needs no fitting"
            )
        # The copy shares the detector's models, which may be large.
        models = (
            getattr(detector, name, None) for name in ("model", "encoder", "backbone", "head")
        )
        detector = copy.deepcopy(detector, {id(model): model for model in models})
        if field == "features":
            detector.fit_features(knowledge.features, knowledge.labels)
        elif hasattr(detector, "fit_blocks"):
            detector.fit_blocks(knowledge.logit_blocks())
        else:
            detector.fit_logits(knowledge.all_logits(), knowledge.labels)
    predict = getattr(detector, f"predict_{field}")
    return lambda outputs: torch.as_tensor(predict(getattr(outputs, field))).detach()


def _with_head(detector: Any, knowledge: Knowledge) -> Any:
    """Returns a copy of the detector that has the learner's last layer."""
    try:
        head = knowledge.linear_head
    except ValueError as error:
        raise ValueError(f"the detector needs a linear last layer, and {error}") from None
    detector = copy.copy(detector)
    detector.head = head
    return detector


def score_images(detector: Any, images: Rows, model: Network, ranks: Ranks = ALONE) -> Tensor:
    """Returns the scores of a detector that needs the model's inputs, such as ODIN."""
    if getattr(detector, "model", model) is None:
        detector = copy.copy(detector)
        detector.model = model
    device = model.encoder.mean.device

    def score(batch: Tensor) -> Tensor:
        x = Rows(batch.to(device), images.are_features).as_inputs()
        return torch.as_tensor(detector(x)).detach().to(device)

    return ranks.map(score, images.values.split(INFERENCE_BATCH))
