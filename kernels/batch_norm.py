"""Fuses batch norm, shortcut and ReLU on a channels-last activation, in two launches each way.

The activation is (rows, channels). A fixed number of programs each add up their share of the rows.
The next launch's programs all add those partial sums in one order, so there are no float atomics. A
program handles a block of up to 64 channels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.tiles import norm_tile


@triton.jit
def _program_share(C: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Returns this program's part of the rows, its channels, and a mask of those that exist."""
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    channels = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    return (tl.program_id(0) // blocks).to(tl.int64), channels, channels < C


@triton.jit
def _tile(
    first: tl.int64, n_rows: tl.int64, share: tl.tuple, C: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """Returns the offsets and the mask of ROWS rows from `first` on, in this program's channels."""
    rows = first + tl.arange(0, ROWS)[:, None]
    return rows * C + share[1][None, :], (rows < n_rows) & share[2][None, :]


@triton.jit
def _load(values: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(values + at, live, 0).to(tl.float32)


@triton.jit
def _store_partial(
    partial: tl.tensor, a: tl.tensor, b: tl.tensor, share: tl.tuple, C: tl.constexpr
) -> None:
    """Stores the column sums of `a` and `b` as this program's two partial sums."""
    part, channels, real = share
    at = partial + 2 * C * part + channels
    tl.store(at, tl.sum(a, 0), real)
    tl.store(at + C, tl.sum(b, 0), real)


@triton.jit
def _totals(partial: tl.tensor, share: tl.tuple, C: tl.constexpr, PARTS: tl.constexpr) -> tl.tuple:
    """Returns the two sums of this program's channels, added up over all parts."""
    at, real = 2 * C * tl.arange(0, PARTS)[:, None] + share[1][None, :], share[2][None, :]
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
    """Stores partial sums and sums of squares, about the first row so that they do not cancel."""
    share = _program_share(C, BLOCK)
    origin = _load(x, share[1], share[2])[None, :]
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(share[0] * ROWS, n_rows, PARTS * ROWS):
        at, live = _tile(first, n_rows, share, C, ROWS)
        centred = tl.where(live, _load(x, at, live) - origin, 0)
        sums += centred
        squares += centred * centred
    _store_partial(partial, sums, squares, share, C)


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
    """Writes the normalised rows, and updates the running statistics.

    With no `partial` sums, as in evaluation, it reads the running statistics and does not change
    them.
    """
    share = _program_share(C, BLOCK)
    part, channels, real = share
    if partial is None:
        mean = _load(running_mean, channels, real)
        inverse = tl.rsqrt(_load(running_var, channels, real) + eps)
    else:
        sums, squares = _totals(partial, share, C, PARTS)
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
    for first in range(share[0] * ROWS, n_rows, PARTS * ROWS):
        at, live = _tile(first, n_rows, share, C, ROWS)
        result = (_load(x, at, live) - mean[None, :]) * scale[None, :] + shift[None, :]
        if shortcut is not None:
            result += _load(shortcut, at, live)
        if RELU:
            result = tl.maximum(result, 0, tl.PropagateNan.ALL)
        tl.store(y + at, result, live)


@triton.jit
def _load_gradient_and_input(
    grad: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    statistics: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    share: tl.tuple,
    C: tl.constexpr,
) -> tl.tuple:
    """Returns the gradient before the ReLU, if `y` is its output, and the standardised input."""
    g = _load(grad, at, live)
    if y is not None:
        g = tl.where(_load(y, at, live) > 0, g, 0)
    channels, real = share[1][None, :], share[2][None, :]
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
    """Stores partial sums of the gradient, and of its product with the standardised input."""
    share = _program_share(C, BLOCK)
    sums = tl.zeros((ROWS, BLOCK), tl.float32)
    products = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(share[0] * ROWS, n_rows, PARTS * ROWS):
        at, live = _tile(first, n_rows, share, C, ROWS)
        g, standard = _load_gradient_and_input(grad, x, y, statistics, at, live, share, C)
        sums += g
        products += g * standard
    _store_partial(partial, sums, products, share, C)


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
    """Writes the gradients of the input, the shortcut, the weight and the bias.

    With s the standardised input, dx = weight / deviation * (g - mean(g) - s * mean(g s)).
    """
    share = _program_share(C, BLOCK)
    part, channels, real = share
    sums, products = _totals(partial, share, C, PARTS)
    if part == 0:
        tl.store(bias_grad + channels, sums, real)
        tl.store(weight_grad + channels, products, real)
    scale = (_load(weight, channels, real) * _load(statistics + C, channels, real))[None, :]
    level, slope = (sums / n_rows)[None, :], (products / n_rows)[None, :]
    for first in range(share[0] * ROWS, n_rows, PARTS * ROWS):
        at, live = _tile(first, n_rows, share, C, ROWS)
        g, standard = _load_gradient_and_input(grad, x, y, statistics, at, live, share, C)
        tl.store(x_grad + at, scale * (g - level - standard * slope), live)
        if shortcut_grad is not None:
            tl.store(shortcut_grad + at, g, live)


def _launch(kernel: triton.JITFunction, x: Tensor, *args: object, **constants: bool) -> None:
    """Launches `kernel` with the tile that suits the shape of `x`, which is not passed on."""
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


def _new_partial_sums(x: Tensor) -> Tensor:
    """Allocates the (parts, 2, channels) buffer of partial sums."""
    return x.new_empty(norm_tile(x.shape[1]).parts, 2, x.shape[1], dtype=torch.float32)


def forward(
    x: Tensor, shortcut: Tensor | None, norm: torch.nn.BatchNorm2d, relu: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns the output and, in training, the batch's means and inverse deviations."""
    y, partial, statistics = torch.empty_like(x), None, None
    if norm.training:
        partial = _new_partial_sums(x)
        statistics = torch.empty_like(partial[0])
        _launch(moments_kernel, x, x, partial)
    running = norm.running_mean, norm.running_var, norm.num_batches_tracked
    inputs = x, shortcut, y, partial, norm.weight, norm.bias, *running, statistics
    _launch(normalise_kernel, x, *inputs, norm.momentum, norm.eps, RELU=relu)
    return y, statistics


def backward(
    grad: Tensor, x: Tensor, y: Tensor | None, statistics: Tensor, weight: Tensor, shortcut: bool
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Returns the gradients of x, the shortcut, the weight and the bias. No ReLU means no `y`."""
    inputs = grad, x, y, statistics, _new_partial_sums(x)
    shortcut_grad = torch.empty_like(x) if shortcut else None
    grads = torch.empty_like(x), shortcut_grad, torch.empty_like(weight), torch.empty_like(weight)
    _launch(gradient_sums_kernel, x, *inputs)
    _launch(gradients_kernel, x, *inputs, weight, *grads)
    return grads
