"""Refuses model outputs for which a detector's scores would be meaningless."""

import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ucl_fast.detectors.core.models import can_read
from ucl_fast.ops.inputs import FLOATS

_SAMPLE_ROWS = 64  # A check samples about this many rows.
_ROUNDING = 1e-5  # Rounding can change a row's sum by this much, in float32 or wider.
# A detector stops checking after it has read this many inconclusive batches back from a GPU.
_MAX_CHECKS = 8
_checks_left: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()


class Needs:
    """Names what a detector assumes of the logits, as bits. An enum would slow small batches."""

    NOTHING = 0
    TWO_CLASSES = 1  # There are at least two logits.
    LOG_SCALE = 2  # They are logits or log-probabilities, and not probabilities.
    LEVEL = 4  # Each row keeps its own offset, which a log-softmax would take away.
    SOFTMAX = TWO_CLASSES | LOG_SCALE
    ENERGY = LOG_SCALE | LEVEL


def single_logit_error(detector: object) -> ValueError:
    """Returns the error for a detector that needs a softmax and got a single logit."""
    return ValueError(
        f"{type(detector).__name__} compares a row's logits with each other, and there is a single "
        "logit, whose softmax is always 1. For a binary classifier's logit z, let the model "
        "return torch.cat([-z, z], 1) / 2; for one class, use a detector on features, such as knn"
    )


def check_logits(
    detector: object,
    logits: Tensor,
    needs: int,
    source: Callable[[], Tensor] | None = None,
) -> None:
    """Raises a ValueError if `logits` (n, classes, ...) are not what the detector needs.

    The shape is checked at each call. The values are read until a batch shows real logits, which
    the first one nearly always does, and never while a graph is compiled or captured.

    Args:
        detector: The detector that errors name, and for which the result is remembered.
        logits: The model's output.
        needs: The bits of `Needs` to check.
        source: Returns the model's output for a blank input. It settles an inconclusive batch: a
            single row, or rows so confident that real logits could look the same.
    """
    if needs & Needs.TWO_CLASSES and logits.ndim > 1 and logits.shape[1] == 1:
        raise single_logit_error(detector)
    if not needs & Needs.LOG_SCALE or is_compiling():
        return
    if not (n_checks := _checks_left.get(detector, _MAX_CHECKS)):
        return
    if logits.ndim < 2 or logits.dtype not in FLOATS or not logits.numel() or not can_read(logits):
        return
    rows = _sample(logits)
    is_inconclusive = len(rows) == 0
    for is_log in (False, True) if needs & Needs.LEVEL else (False,):
        if len(rows) and _sum_to_one(rows, is_log):
            if _are_conclusive(rows, is_log) or (source and _blank_input_confirms(source, is_log)):
                raise _normalised_error(detector, is_log)
            is_inconclusive = True
    cost = 0 if logits.is_cpu else 1
    _checks_left[detector] = n_checks - cost if is_inconclusive else 0


def are_plainly_logits(logits: Tensor) -> bool:
    """Tells whether the first few values of a CPU tensor already rule out normalised rows."""
    if not can_read(logits) or logits.dtype is not torch.float32 or logits.ndim != 2:
        return False
    values = (logits.detach() if logits.requires_grad else logits).numpy().flat[:16].tolist() or [0]
    return bool(max(values) > 1 or min(values) < 0 < max(values))


def _sample(logits: Tensor) -> Tensor:
    """Returns some of the rows that have a finite largest value, on the CPU and in float64."""
    rows = logits.detach()[:: max(1, len(logits) // _SAMPLE_ROWS)].movedim(1, -1).flatten(0, -2)
    rows = rows[:: max(1, len(rows) // _SAMPLE_ROWS)].cpu().double()
    return rows[rows.amax(1).isfinite()]


def _tolerance(rows: Tensor) -> float:
    """Returns the rounding of the narrowest type that holds the rows, which may have made them."""
    for dtype in (torch.bfloat16, torch.float16):
        if torch.equal(rows, rows.to(dtype).double()):
            return 4 * torch.finfo(dtype).eps
    return _ROUNDING


def _gap(rows: Tensor, is_log: bool) -> float:
    """Returns how far the rows are, at worst, from probabilities or their logarithms."""
    gaps = rows.logsumexp(1) if is_log else rows.sum(1) - 1
    return float(gaps.abs().max()) if is_log or rows.min() >= 0 else torch.inf


def _sum_to_one(rows: Tensor, is_log: bool) -> bool:
    """Tells whether the rows are probabilities, or with `is_log` their logarithms."""
    return _gap(rows, is_log) <= _tolerance(rows)


def _are_conclusive(rows: Tensor, is_log: bool) -> bool:
    """Tells whether rows that sum to one are too many to do so by chance.

    A confident row says little, since real logits such as (0, -50) are their own log-softmax.
    """
    distinct, tolerance = rows.sort(1).values.unique(dim=0), _tolerance(rows)
    uncertainties = -distinct[:, -1] if is_log else 1 - distinct[:, -1]
    if (uncertainties > 4 * tolerance).sum() >= (2 if tolerance == _ROUNDING else 6):
        return True
    return len(distinct) >= 16 and _gap(rows, is_log) <= tolerance / 2


def _blank_input_confirms(source: Callable[[], Tensor], is_log: bool) -> bool:
    """Tells whether the model's output for a blank input is normalised too."""
    with torch.no_grad():
        rows = _sample(source())
    return len(rows) > 0 and _sum_to_one(rows, is_log)


def _normalised_error(detector: object, is_log: bool) -> ValueError:
    """Returns the error for probabilities, or with `is_log` for log-probabilities."""
    name = type(detector).__name__
    if is_log:
        return ValueError(
            f"{name} needs logits, and got log-probabilities, whose energy is always 0; take the "
            "LogSoftmax off the end of the model, or use a detector that reads only the softmax, "
            "such as MaxSoftmax"
        )
    return ValueError(
        f"{name} needs logits, and got probabilities, which sum to 1 in each row; take the Softmax "
        "off the end of the model, or give their logarithms to a detector that reads only the "
        "softmax, such as MaxSoftmax"
    )
