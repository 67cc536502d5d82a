"""The losses that keep old classes. They never wait for the GPU, so a graph can capture them."""

import math

from torch import Tensor
from torch.nn import functional as F

from ucl_fast.ops.inputs import check_count, check_real


def distill_loss(
    logits: Tensor,
    teacher_logits: Tensor,
    targets: Tensor | None = None,
    *,
    temperature: float = 2.0,
) -> Tensor:
    """Computes the distillation loss of He and Zhu's baseline.

    The loss is a * KD + (1 - a) * cross-entropy, where a is the old classes' share of all classes.
    KD is the KL divergence from the teacher's softmax over its m classes to the student's over its
    first m, both at `temperature`, with no T^2 factor.

    Args:
        logits: The student's logits (n, old + new).
        teacher_logits: The teacher's logits (n, old). No gradient reaches them.
        targets: Each row's class, as an index into `logits`. With None, the loss is KD alone.
        temperature: Softens both softmaxes.

    Returns:
        The mean loss of the batch, as a scalar.

    Raises:
        ValueError: The shapes do not agree, or `temperature` is not above 0.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> logits = torch.tensor([[2.0, 0.0, 1.0]])
        >>> round(abs(float(uf.distill_loss(logits, logits[:, :2]))), 4)
        0.0
    """
    if (
        logits.ndim != 2
        or teacher_logits.ndim != 2
        or len(logits) != len(teacher_logits)
        or teacher_logits.shape[1] > logits.shape[1]
    ):
        raise ValueError(
            f"logits has shape {tuple(logits.shape)} and teacher_logits "
            f"{tuple(teacher_logits.shape)}; expected (n, old + new) and (n, old)"
        )
    n_old, temperature = teacher_logits.shape[1], check_real(temperature, "temperature")
    student = (logits[:, :n_old] / temperature).log_softmax(1)
    teacher = (teacher_logits.detach() / temperature).softmax(1)
    divergence = F.kl_div(student, teacher, reduction="batchmean")
    if targets is None:
        return divergence
    share = n_old / logits.shape[1]
    return share * divergence + (1 - share) * F.cross_entropy(logits, targets)


def lucir_loss(
    cosines: Tensor,
    features: Tensor,
    teacher_features: Tensor,
    targets: Tensor,
    *,
    n_old: int,
    scale: Tensor | float,
    base_weight: float = 5.0,
    margin: float = 0.5,
    n_rivals: int = 2,
) -> Tensor:
    """Computes LUCIR's loss (Hou et al. 2019): cross-entropy, feature drift and margin ranking.

    Args:
        cosines: The cosines (n, old + new) between the features and each class's weights.
        features: The student's features (n, d).
        teacher_features: The teacher's features (n, d). No gradient reaches them.
        targets: Each row's class, as an index into `cosines`.
        n_old: How many of the classes are old.
        scale: The factor that turns cosines into logits.
        base_weight: The drift, mean(1 - cos(features, teacher_features)), is weighted by this times
            sqrt(old / new).
        margin: How far an old image's own cosine must lead those of its rivals.
        n_rivals: How many of the highest new-class cosines count as rivals.

    Returns:
        The mean loss of the batch, as a scalar.

    Raises:
        ValueError: The shapes do not agree, or there is no old class or no new one.
    """
    if cosines.ndim != 2 or features.shape != teacher_features.shape:
        raise ValueError(
            f"cosines, features and teacher_features have shapes {tuple(cosines.shape)}, "
            f"{tuple(features.shape)} and {tuple(teacher_features.shape)}; expected "
            "(n, classes), (n, d) and (n, d)"
        )
    n_new = cosines.shape[1] - check_count(n_old, "n_old")
    if n_new < 1:
        raise ValueError(f"n_old is {n_old}; expected fewer than the {cosines.shape[1]} classes")
    drift = 1 - F.cosine_similarity(features, teacher_features.detach()).mean()
    rivals = cosines[:, n_old:].topk(min(check_count(n_rivals, "n_rivals"), n_new)).values
    shortfall = (margin - cosines.gather(1, targets[:, None]) + rivals).relu().mean(1)
    is_old = targets < n_old
    ranking = (shortfall * is_old).sum() / is_old.sum().clamp_min(1)
    weight = base_weight * math.sqrt(n_old / n_new)
    return F.cross_entropy(scale * cosines, targets) + weight * drift + ranking
