"""Batch norm, shortcut and ReLU of a channels-last activation: two launches each way.

The activation is (rows, channels). A fixed number of programs each add up their share of the rows.
The next launch's programs all add those partial sums in one order, so there are no atomics.
A program has a block of up to 64 channels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.tiles import norm_tile


@triton.jit
def _own(C: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Returns this program's part of the rows, its channels, and which of those there are."""
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    channels = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), channels, channels < C


@triton.jit
def _tile(
    first: tl.int64, n_rows: tl.int64, own: tl.tuple, C: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    rows = first + tl.arange(0, ROWS)[:, None]
    return rows * C + own[1][None, :], (rows < n_rows) & own[2][None, :]


@triton.jit
def _load(values: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(values + at, live, 0).to(tl.float32)


@triton.jit
def _store_partial(
    partial: tl.tensor, a: tl.tensor, b: tl.tensor, own: tl.tuple, C: tl.constexpr
) -> None:
    part, channels, real = own
    at = partial + 2 * C * part + channels
    tl.store(at, tl.sum(a, 0), real)
    tl.store(at + C, tl.sum(b, 0), real)


@triton.jit
def _totals(partial: tl.tensor, own: tl.tuple, C: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    at, real = 2 * C * tl.arange(0, PARTS)[:, None] + own[1][None, :], own[2][None, :]
    return tl.sum(_load(partial, at, real), 0), tl.sum(_load(partial + C, at, real), 0)


@triton.jit(do_not_specialize=["n_rows"])
def moments_kernel(
    x: tl.tensor,
    partial: tl.tensor,
    n_rows: tl.int64,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Sums and sums of squares, about the first row so that the variance does not cancel."""
    own = _own(C, BLOCK)
    origin = _load(x, own[1], own[2])[None, :]
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(own[0] * ROWS, n_rows, PARTS * ROWS):
        at, live = _tile(first, n_rows, own, C, ROWS)
        centred = tl.where(live, _load(x, at, live) - origin, 0)
        sums += centred
        squares += centred * centred
    _store_partial(partial, sums, squares, own, C)


@triton.jit(do_not_specialize=["n_rows"])
def normalise_kernel(
    x: tl.tensor,
    shortcut: tl.tensor,
    y: tl.tensor,
    partial: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    n_batches: tl.tensor,
    statistics: tl.tensor,
    momentum: tl.float32,
    eps: tl.float32,
    n_rows: tl.int64,
    RELU: tl.constexpr,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """With no `partial` sums, it uses the running statistics and leaves them alone."""
    own = _own(C, BLOCK)
    part, channels, real = own
    if partial is None:
        mean = _load(running_mean, channels, real)
        inverse = tl.rsqrt(_load(running_var, channels, real) + eps)
    else:
        sums, squares = _totals(partial, own, C, PARTS)
        offset = sums / n_rows
        mean = _load(x, channels, real) + offset
        variance = tl.maximum(squares / n_rows - offset * offset, 0, tl.PropagateNan.ALL)
        inverse = tl.rsqrt(variance + eps)
        if part == 0:
            tl.store(statistics + channels, mean, real)
            tl.store(statistics + C + channels, inverse, real)
            old_mean = _load(running_mean, channels, real)
            old_var = _load(running_var, channels, real)
            tl.debug_barrier()  # every thread has read these before one writes them
            unbiased = variance * n_rows / (n_rows - 1)
            tl.store(running_mean + channels, old_mean + momentum * (mean - old_mean), real)
            tl.store(running_var + channels, old_var + momentum * (unbiased - old_var), real)
            tl.atomic_add(n_batches, 1, tl.program_id(0) == 0, sem="relaxed")
    scale, shift = _load(weight, channels, real) * inverse, _load(bias, channels, real)
    for first in range(own[0] * ROWS, n_rows, PARTS * ROWS):
        at, live = _tile(first, n_rows, own, C, ROWS)
        result = (_load(x, at, live) - mean[None, :]) * scale[None, :] + shift[None, :]
        if shortcut is not None:
            result += _load(shortcut, at, live)
        if RELU:
            result = tl.maximum(result, 0, tl.PropagateNan.ALL)
        tl.store(y + at, result, live)


@triton.jit
def _incoming(
    grad: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    own: tl.tuple,
    C: tl.constexpr,
) -> tl.tuple:
    """The gradient before the ReLU, if `y` is its output, and the standardised input."""
    g = _load(grad, at, live)
    if y is not None:
        g = tl.where(_load(y, at, live) > 0, g, 0)
    channels, real = own[1][None, :], own[2][None, :]
    mean, inverse = _load(statistics, channels, real), _load(statistics + C, channels, real)
    return g, (_load(x, at, live) - mean) * inverse


@triton.jit(do_not_specialize=["n_rows"])
def gradient_sums_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    partial: tl.tensor,
    n_rows: tl.int64,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    own = _own(C, BLOCK)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    products = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(own[0] * ROWS, n_rows, PARTS * ROWS):
        at, live = _tile(first, n_rows, own, C, ROWS)
        g, standard = _incoming(grad, x, y, statistics, at, live, own, C)
        sums += g
        products += g * standard
    _store_partial(partial, sums, products, own, C)


@triton.jit(do_not_specialize=["n_rows"])
def gradients_kernel(
    grad: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    partial: tl.tensor,
    weight: tl.tensor,
    x_grad: tl.tensor,
    shortcut_grad: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    n_rows: tl.int64,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """With s the standardised input: dx = weight / deviation * (g - mean(g) - s * mean(g s))."""
    own = _own(C, BLOCK)
    part, channels, real = own
    sums, products = _totals(partial, own, C, PARTS)
    if part == 0:
        tl.store(bias_grad + channels, sums, real)
        tl.store(weight_grad + channels, products, real)
    scale = (_load(weight, channels, real) * _load(statistics + C, channels, real))[None, :]
    level, slope = (sums / n_rows)[None, :], (products / n_rows)[None, :]
    for first in range(own[0] * ROWS, n_rows, PARTS * ROWS):
        at, live = _tile(first, n_rows, own, C, ROWS)
        g, standard = _incoming(grad, x, y, statistics, at, live, own, C)
        tl.store(x_grad + at, scale * (g - level - standard * slope), live)
        if shortcut_grad is not None:
            tl.store(shortcut_grad + at, g, live)


def _launch(kernel: triton.JITFunction, x: Tensor, *args: object, **constants: bool) -> None:
    """`x` gives the shape, and is not passed on."""
    channels, tile = x.shape[1], norm_tile(x.shape[1])
    launch.launch(
        kernel,
        tile.parts * -(-channels // tile.channels),
        *args,
        x.numel() // channels,
        **constants,
        C=channels,
        BLOCK=tile.channels,
        ROWS=tile.rows,
        PARTS=tile.parts,
        num_warps=tile.num_warps,
    )


def _partial_sums(x: Tensor) -> Tensor:
    return x.new_empty(norm_tile(x.shape[1]).parts, 2, x.shape[1], dtype=torch.float32)


def forward(
    x: Tensor, shortcut: Tensor | None, norm: torch.nn.BatchNorm2d, relu: bool
) -> tuple[Tensor, Tensor | None]:
    """The result and, in training, the batch's means and inverse deviations."""
    y, partial, statistics = torch.empty_like(x), None, None
    if norm.training:
        partial = _partial_sums(x)
        statistics = torch.empty_like(partial[0])
        _launch(moments_kernel, x, x, partial)
    running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    inputs = x, shortcut, y, partial, norm.weight, norm.bias, *running, statistics
    _launch(normalise_kernel, x, *inputs, norm.momentum, norm.eps, RELU=relu)
    return y, statistics


def backward(
    grad: Tensor, x: Tensor, y: Tensor | None, statistics: Tensor, weight: Tensor, shortcut: bool
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """The gradients of x, the shortcut, the weight and the bias. `y` is None with no ReLU."""
    inputs = grad, x, y, statistics, _partial_sums(x)
    shortcut_grad = torch.empty_like(x) if shortcut else None
    grads = torch.empty_like(x), shortcut_grad, torch.empty_like(weight), torch.empty_like(weight)
    _launch(gradient_sums_kernel, x, *inputs)
    _launch(gradients_kernel, x, *inputs, weight, *grads)
    return grads
