"""The jobs of `ucl-fast check`: each kernel's call, the same in plain torch, and how to judge it.

The plain form runs twice: in float64 on the CPU for the right answer, and on the device for a time.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ucl_fast.ops.assign import assign
from ucl_fast.ops.backends import choose_backend
from ucl_fast.ops.generalised_entropy import FLOOR, generalised_entropy
from ucl_fast.ops.herd import herd, herd_torch
from ucl_fast.ops.kmeans.dense import kmeans
from ucl_fast.ops.layers.batch_norm import batch_norm
from ucl_fast.ops.layers.convolution import Conv3x3
from ucl_fast.ops.neighbours.nn_descent import RECALL, descend
from ucl_fast.ops.neighbours.running_search import Search
from ucl_fast.ops.neighbours.search import neighbours
from ucl_fast.ops.scores import energy, score_logits
from ucl_fast.ops.shaping import quantiles, shape
from ucl_fast.ops.task_confidence import task_confidence

SCORE, DISTANCE = 1e-5, 1e-4


def score_error(ours: Tensor, exact: Tensor, *_: Tensor) -> Tensor:
    return (ours - exact).abs() / exact.abs().clamp_min(1)


class Case(NamedTuple):
    name: str
    inputs: tuple[Tensor, ...]
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    limit: float = SCORE
    errors: Callable[..., Tensor] = score_error
    """Of our answer, the right one and the inputs, all on the CPU and in float64."""
    on_gpu: bool = True
    """Whether a GPU has a kernel of its own for it."""


def _four(z: Tensor) -> Tensor:
    log_p = z.log_softmax(1)
    p = log_p.exp()
    return torch.stack([p.amax(1), -z.logsumexp(1), -(p * log_p).sum(1), z.amax(1)])


def _our_four(z: Tensor) -> Tensor:
    names = "max_softmax", "energy", "entropy", "max_logit"
    return torch.stack([*score_logits(z, names).values()])


def _confidence(z: Tensor, norms: Tensor) -> Tensor:
    p = (z / norms).softmax(1)
    top, winner = p.max(1)
    own = p.view(len(z), -1, 10)[torch.arange(len(z), device=z.device), winner // 10]
    return top / (torch.special.entr(own / own.sum(1, keepdim=True)).sum(1) / math.log(10) + 1e-5)


def _gen(z: Tensor) -> Tensor:
    p = z.softmax(1).clamp(FLOOR, 1 - FLOOR)
    return (p * (1 - p)).pow(0.1).mean(1)


def _sharpened(x: Tensor, kept: int = 100) -> Tensor:
    top, places = x.topk(kept)
    return torch.zeros_like(x).scatter(1, places, top * (x.sum(1) / top.sum(1)).exp()[:, None])


def _quantile(z: Tensor, fraction: float = 0.9) -> Tensor:
    """Of each column. torch's own needs float64, which some devices lack."""
    ordered, place = z.sort(0).values, fraction * (len(z) - 1)
    return ordered[math.floor(place)].lerp(ordered[math.ceil(place)], place % 1)


def _nearest(k: int) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, y: torch.cdist(_real(x), _real(y)).topk(k, largest=False).values.square()


def _real(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float16 else x


def _search_errors(ours: tuple[Tensor, Tensor], exact: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Of the distances returned, and of those to the rows chosen."""
    indices, distances = (field.view(exact.shape) for field in ours)
    reached = (x[:, None] - y[indices]).square().sum(2)
    return (torch.stack([distances, reached]) / exact - 1).abs()


def _descent(x: Tensor) -> tuple[Tensor, Tensor]:
    search, sample = Search(x, None, 3, False, "native"), torch.arange(100)
    descend(search, sample, neighbours(x[sample], 4, x)[1][:, -1:] * (1 + 1e-6), 1e5, None)
    return search.lists


def _graph_errors(ours: tuple[Tensor, Tensor], exact: Tensor, x: Tensor) -> Tensor:
    """Of the distances returned, and by how much the recall falls short."""
    reached = (x[:, None] - x[ours[0]]).square().sum(2)
    recall = (reached <= exact[:, -1:] * (1 + DISTANCE)).double().mean()
    return (ours[1] / reached - 1).abs().clamp_min(RECALL - recall)


def _lloyd(x: Tensor, k: int = 20) -> Tensor:
    """The inertia after five iterations from the first rows."""
    centroids = x[:k]
    for _ in range(5):
        members = F.one_hot(torch.cdist(x, centroids).argmin(1), k).to(x.dtype)
        centroids = members.T @ x / members.sum(0)[:, None]
    return torch.cdist(x, centroids).amin(1).square().sum()


def _with_gradient(layer: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    def run(x: Tensor, weight: Tensor, seed: Tensor) -> tuple[Tensor, ...]:
        x, weight = (value.detach().requires_grad_() for value in (x, weight))
        y = layer(x, weight)
        return y.detach(), *torch.autograd.grad(y, (x, weight), seed.to(y.dtype))

    return run


def _norm_errors(ours: tuple[Tensor, ...], exact: tuple[Tensor, ...], *_: Tensor) -> Tensor:
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)])


def _our_convolution(x: Tensor, weight: Tensor) -> Tensor:
    layer = Conv3x3(16, 16, 3, padding=1, bias=False, device="meta")
    y: Tensor = torch.func.functional_call(layer, {"weight": weight}, x)
    return y


def _our_norm(x: Tensor, weight: Tensor) -> Tensor:
    norm = nn.BatchNorm2d(16, device=x.device)
    del norm.weight
    norm.weight = weight  # type: ignore[assignment]
    return batch_norm(x, norm, None, False)


def _plain_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, weight, torch.zeros_like(weight), training=True)


def cases(device: torch.device) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    z = 3 * draw(10_000, 100)
    yield Case("scores, 10,000 x 100", (z,), _our_four, _four)
    yield Case("scores, 8 x 128,000", (3 * draw(8, 128_000),), _our_four, _four)
    yield Case(
        "energy, T = 1000",
        (z,),
        lambda z: energy(z, temperature=1000),
        lambda z: -1000 * (z / 1000).logsumexp(1),
    )
    yield Case(
        "task confidence", (z, torch.linspace(1, 2, 100)),
        lambda z, norms: task_confidence(z, norms, [10] * 10), _confidence,
    )  # fmt: skip
    yield Case("generalised entropy", (z,), generalised_entropy, _gen)
    steps = (torch.arange(1000)[:, None] + 167 * torch.arange(512)) % 521  # no ties in a row
    activations = (steps / 521) ** torch.linspace(1, 4, 1000)[:, None]
    yield Case("shaping", (activations,), lambda x: shape(x, 100, "sharpen"), _sharpened)
    long_rows = (torch.arange(4)[:, None] + 167 * torch.arange(20_000)) % 20_011 / 20_011
    yield Case(
        "shaping, long rows",
        (long_rows,),
        lambda x: shape(x, 7000, "sharpen"),
        lambda x: _sharpened(x, 7000),
    )
    yield Case(
        "one quantile of all",
        (z.view(-1, 1),),
        lambda z: quantiles(z.T, [0.9])[:, 0],
        _quantile,
    )
    yield Case("quantiles", (z,), lambda z: quantiles(z.T, [0.9])[:, 0], _quantile)

    x, y = draw(10_000, 64) + 100, draw(300, 64) + 100  # the offset shows a product that cancels
    search = DISTANCE, _search_errors
    yield Case("assign, float32", (x, y), assign, _nearest(1), *search)
    halves = draw(5000, 384).half(), draw(300, 384).half()
    yield Case("assign, float16", halves, assign, _nearest(1), *search)
    yield Case("neighbours", (y, x), lambda x, y: neighbours(x, 10, y), _nearest(10), *search)

    yield Case(
        "neighbour graph", (draw(2000, 8),), _descent, lambda x: _nearest(4)(x, x)[:, 1:], DISTANCE,
        _graph_errors, on_gpu=False,
    )  # fmt: skip

    blobs = (5 * draw(20, 64)).repeat(500, 1) + draw(10_000, 64)  # the first rows are one of each
    yield Case(
        "K-means", (blobs,), lambda x: kmeans(x, 20, init=x[:20], max_iter=5).inertia, _lloyd,
        DISTANCE,
    )  # fmt: skip
    yield Case("k-means++", (blobs,), lambda x: kmeans(x, 20, n_init=3).inertia, _lloyd, DISTANCE)
    yield Case(
        "herding", (draw(500, 64),), lambda x: herd(x, 50), lambda x: herd_torch(x, 50), 0,
        on_gpu=False,
    )  # fmt: skip

    maps, seed = (draw(32, 32, 32, 16).permute(0, 3, 1, 2) for _ in range(2))
    yield Case(
        "convolution", (maps, draw(16, 16, 3, 3), seed), _with_gradient(_our_convolution),
        _with_gradient(lambda x, weight: F.conv2d(x, weight, padding=1)), SCORE, _norm_errors,
        on_gpu=False,
    )  # fmt: skip
    is_halved = device.type == "cuda" or choose_backend(None, device) == "triton"
    kind, limit = (torch.bfloat16, 2.0**-8) if is_halved else (torch.float32, SCORE)
    yield Case(
        "batch norm", (maps.to(kind), draw(16), seed.to(kind)), _with_gradient(_our_norm),
        _with_gradient(_plain_norm), limit, _norm_errors,
    )  # fmt: skip
