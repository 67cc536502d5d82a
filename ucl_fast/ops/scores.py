"""Computes scores of a classifier's logits, from one read of them."""

from collections.abc import Mapping, Sequence
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, get_num_threads
from torch._C import _from_dlpack
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.backends import Backend, choose_backend
from ucl_fast.ops.devices import widest_float
from ucl_fast.ops.inputs import (
    Array,
    as_logits,
    check_real,
    like,
    result_dtype,
    row_blocks,
)
from ucl_fast.ops.operators import define_operator, needs_operator, needs_reference

# A score's place here is its `kind` in the kernels. The first three take a temperature.
SCORES = ("max_softmax", "energy", "entropy", "max_logit", "argmax")
MAX_SOFTMAX, ENERGY, ENTROPY, MAX_LOGIT, ARGMAX = range(5)
_KINDS = {name: kind for kind, name in enumerate(SCORES)}


def max_softmax(
    logits: Array, *, temperature: float = 1.0, dtype: Any = None, backend: Backend | None = None
) -> Array:
    """Returns the largest entry of softmax(z / T) for each row z. Higher means more known.

    The result is within 1e-5 of float64's, and has a gradient. Logits of -inf are masked out. A row
    with a NaN or +inf, or with no finite logit, gives NaN.

    Args:
        logits: A floating-point array, (n, classes).
        temperature: T, a finite number above 0.
        dtype: The result's type, float32 or float64. None gives float64 only for float64 logits.
            float64 keeps saturated softmaxes distinct.
        backend: "auto", "native", "triton" or "torch". None takes `UCL_FAST_BACKEND`, or "auto".

    Returns:
        The scores (n,) in (0, 1], as a tensor if `logits` is one and as a NumPy array otherwise.

    Raises:
        ValueError: `logits` is not (n, classes), an option is out of range, or the backend cannot
            run.
        TypeError: `logits` is not a dense floating-point array, or `temperature` is not a number.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> uf.max_softmax(torch.tensor([[0.0, 0.0], [2.0, 0.0]]))
        tensor([0.5000, 0.8808])
    """
    return _one_score(logits, MAX_SOFTMAX, temperature, dtype, backend)


def energy(
    logits: Array, *, temperature: float = 1.0, dtype: Any = None, backend: Backend | None = None
) -> Array:
    """Returns -T * logsumexp(z / T) for each row z. Higher means more novel.

    The result is within 1e-5 of float64's, relative or absolute, and has a gradient, so it can be a
    loss. Logits of -inf are masked out, and a row with only those gives +inf. A row with a NaN
    gives NaN.

    Args:
        logits: A floating-point array, (n, classes).
        temperature: T, a finite number above 0.
        dtype: The result's type, float32 or float64. None gives float64 only for float64 logits.
            float64 keeps the energies distinct at a temperature such as 1000.
        backend: "auto", "native", "triton" or "torch". None takes `UCL_FAST_BACKEND`, or "auto".

    Returns:
        The scores (n,), as a tensor if `logits` is one and as a NumPy array otherwise.

    Raises:
        ValueError: `logits` is not (n, classes), an option is out of range, or the backend cannot
            run.
        TypeError: `logits` is not a dense floating-point array, or `temperature` is not a number.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> uf.energy(torch.tensor([[0.0, 0.0], [2.0, 0.0]]))
        tensor([-0.6931, -2.1269])
    """
    return _one_score(logits, ENERGY, temperature, dtype, backend)


def score_logits(
    logits: Array,
    scores: Sequence[str] = SCORES,
    *,
    temperature: float | Mapping[str, float] = 1.0,
    dtype: Any = None,
    backend: Backend | None = None,
) -> dict[str, Array]:
    """Computes several scores of the logits from one read of them.

    Logits of -inf are masked out. With no finite logit in a row, its energy is +inf, and its max
    softmax and entropy are NaN. A NaN logit makes its row's scores NaN, and the argmax points at
    it. All scores but the argmax have gradients.

    Args:
        logits: A floating-point array, (n, classes).
        scores: Any of "max_softmax", "energy", "entropy" (in nats), "max_logit" and "argmax".
        temperature: The temperature of max softmax, energy and entropy: one number for all three,
            or {score: T} with 1 for those left out.
        dtype: The result's type, float32 or float64. None gives float64 only for float64 logits.
            The argmax is always int64.
        backend: "auto", "native", "triton" or "torch". None takes `UCL_FAST_BACKEND`, or "auto".

    Returns:
        A dict from each name in `scores` to its values (n,), as tensors if `logits` is one and as
        NumPy arrays otherwise.

    Raises:
        ValueError: `logits` is not (n, classes), `scores` is empty or has an unknown name, a
            temperature is for a score that was not asked for or takes none, an option is out of
            range, or the backend cannot run.
        TypeError: `logits` is not a dense floating-point array, `scores` is one string, or a
            temperature is not a number.

    Examples:
        >>> import torch
        >>> import ucl_fast as uf
        >>> uf.score_logits(torch.tensor([[0.0, 0.0], [0.0, 2.0]]), ["entropy", "argmax"])
        {'entropy': tensor([0.6931, 0.3653]), 'argmax': tensor([0, 1])}
    """
    if isinstance(scores, str):
        raise TypeError(f"scores is the string {scores!r}; expected a list, as in [{scores!r}]")
    key = tuple(scores)
    names, kinds = _CHECKED_NAMES.get(key) or _check_names(key)
    if (
        dtype is None
        and backend is None
        and (capsules := _try_fast_path(logits, kinds, temperature))
    ):
        return dict(zip(names, map(_from_dlpack, capsules), strict=True))
    z = as_logits(logits)
    temperatures = _check_temperatures(temperature, names)
    values = _scores(z, [*kinds], temperatures, result_dtype(z.dtype, dtype), backend)
    return {name: like(value, logits) for name, value in zip(names, values, strict=True)}


def _check_names(scores: tuple[str, ...]) -> tuple[list[str], tuple[int, ...]]:
    """Checks the names of scores, and returns the distinct ones and their kinds."""
    names = list(dict.fromkeys(scores))
    if not names or not all(name in _KINDS for name in names):
        raise ValueError(f"scores is {names}; expected one or more of {', '.join(SCORES)}")
    return names, tuple(_KINDS[name] for name in names)


# Every valid choice is checked in advance: for a small batch, the check costs a tenth of the call.
_CHECKED_NAMES = {
    key: _check_names(key) for count in range(1, 6) for key in permutations(SCORES, count)
}


def _check_temperatures(temperature: float | Mapping[str, float], names: list[str]) -> list[float]:
    """Checks `temperature`, and returns those of max softmax, energy and entropy."""
    if not isinstance(temperature, Mapping):
        return [check_real(temperature, "temperature")] * 3
    allowed = [name for name in SCORES[:3] if name in names]
    for name in temperature:
        if name not in allowed:
            raise ValueError(f"temperature has the key {name!r}; expected keys among {allowed}")
    return [check_real(temperature.get(name, 1.0), f"temperature of {name}") for name in SCORES[:3]]


def _try_fast_path(logits: Array, kinds: tuple[int, ...], temperature: object) -> list[Any] | None:
    """Returns the scores as DLPack capsules, by a fast path for float32 tensors on the CPU.

    It returns None for any call that the fast path does not cover, an invalid one included.
    """
    if (
        needs_operator(logits)
        or not logits.is_cpu
        or logits.layout is not torch.strided
        or type(temperature) is not float
        or backends.native_problem
    ):
        return None
    return backends.native.everyday_scores(to_dlpack(logits), kinds, temperature, get_num_threads())


def _one_score(
    logits: Array, kind: int, temperature: float, dtype: Any, backend: str | None
) -> Array:
    if (
        dtype is None
        and backend is None
        and (capsules := _try_fast_path(logits, (kind,), temperature))
    ):
        return _from_dlpack(capsules[0])
    z = as_logits(logits)
    temperatures = [check_real(temperature, "temperature")] * 3
    return like(_scores(z, [kind], temperatures, result_dtype(z.dtype, dtype), backend)[0], logits)


def _scores(
    logits: Tensor,
    kinds: list[int],
    temperatures: list[float],
    dtype: torch.dtype,
    backend: str | None,
) -> list[Tensor]:
    if needs_reference():
        return scores_torch(logits, kinds, temperatures, dtype)
    run = torch.ops.ucl_fast.scores if needs_operator(logits) else _run
    return run(logits, kinds, temperatures, dtype, backend)


def _outputs(
    logits: Tensor, kinds: list[int], temperatures: list[float], dtype: torch.dtype, backend: Any
) -> list[Tensor]:
    """Allocates one output for each score. It also gives torch.compile their shapes."""
    n = logits.shape[0]
    return [logits.new_empty(n, dtype=torch.int64 if kind == ARGMAX else dtype) for kind in kinds]


def _run(
    logits: Tensor,
    kinds: list[int],
    temperatures: list[float],
    dtype: torch.dtype,
    backend: str | None,
) -> list[Tensor]:
    backend = choose_backend(backend, logits.device)
    if backend == "torch":
        return scores_torch(logits, kinds, temperatures, dtype)
    outputs = _outputs(logits, kinds, temperatures, dtype, backend)
    # In this range 1 / T fits float32.
    a, b, c = temperatures
    in_range = 1e-30 < a < 1e30 and 1e-30 < b < 1e30 and 1e-30 < c < 1e30
    in_double = dtype is torch.float64 or logits.dtype is torch.float64 or not in_range
    slots: list[Any] = [None] * 5  # The kernels take one output, or None, for each kind.
    for place, kind in enumerate(kinds):
        slots[kind] = to_dlpack(outputs[place]) if backend == "native" else outputs[place]
    if backend == "native":
        argmax, threads = slots.pop(), get_num_threads()
        backends.native.scores(to_dlpack(logits), temperatures, in_double, slots, argmax, threads)
    else:
        from ucl_fast.kernels.scores import scores

        scores(logits, temperatures, in_double, slots)
    return outputs


def scores_torch(
    logits: Tensor, kinds: list[int], temperatures: list[float], dtype: torch.dtype
) -> list[Tensor]:
    """Computes the scores in float64, a block of rows at a time. This is the reference."""

    def score(z: Tensor, kind: int) -> Tensor:
        if kind == ARGMAX:
            return z.argmax(1)
        if kind == MAX_LOGIT:
            return z.amax(1).to(dtype)
        scaled = z / temperatures[kind]
        if kind == ENERGY:
            return (-temperatures[kind] * scaled.logsumexp(1)).to(dtype)
        p = scaled.softmax(1)
        return (p.amax(1) if kind == MAX_SOFTMAX else torch.special.entr(p).sum(1)).to(dtype)

    blocks = (logits[rows].to(widest_float(logits)) for rows in row_blocks(*logits.shape))
    values = [[score(z, kind) for kind in kinds] for z in blocks]
    return [torch.cat(column) for column in zip(*values, strict=True)]


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    logits, ctx.kinds, ctx.temperatures, ctx.dtype, _ = inputs
    ctx.save_for_backward(logits)


def _backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Tensor | None, ...]:
    (logits,) = ctx.saved_tensors
    z = logits.to(torch.promote_types(logits.dtype, ctx.dtype))
    total = torch.zeros_like(z)
    for kind, grad in zip(ctx.kinds, grads, strict=True):
        if grad is not None and kind != ARGMAX:
            temperature = 1.0 if kind == MAX_LOGIT else ctx.temperatures[kind]
            total = total + grad[:, None] * _derivative(z, kind, temperature)
    return total.to(logits.dtype), None, None, None, None


def _derivative(z: Tensor, kind: int, temperature: float) -> Tensor:
    """Returns a score's derivative by each logit. In the comments, p = softmax(z / T)."""
    if kind == MAX_LOGIT:
        return torch.zeros_like(z).scatter(1, z.argmax(1, keepdim=True), 1.0)
    log_p = (z / temperature).log_softmax(1)
    p = log_p.exp()
    if kind == ENERGY:
        return -p
    if kind == ENTROPY:  # -p (log p + H) / T
        terms = p * log_p.masked_fill(p == 0, 0)
        return (p * terms.sum(1, keepdim=True) - terms) / temperature
    # p_max (onehot - p) / T. The winner's 1 - p is the sum of the others, which does not cancel.
    winner = z.argmax(1, keepdim=True)
    others = p.scatter(1, winner, 0.0)
    signed = (-others).scatter(1, winner, others.sum(1, keepdim=True))
    return p.gather(1, winner) * signed / temperature


define_operator(
    "scores",
    "(Tensor logits, int[] kinds, float[] temperatures, ScalarType dtype, str? backend)"
    " -> Tensor[]",
    _run,
    _outputs,
    backward=(_save_for_backward, _backward),
)
