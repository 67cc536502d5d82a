"""Lists the cases of `ucl-fast check`: a kernel's call, the same in plain torch, and its limit.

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
from ucl_fast.ops.generalised_entropy import PROBABILITY_FLOOR, generalised_entropy
from ucl_fast.ops.herd import herd, herd_torch
from ucl_fast.ops.kmeans.fit import kmeans
from ucl_fast.ops.layers.batch_norm import batch_norm
from ucl_fast.ops.layers.convolution import Conv3x3
from ucl_fast.ops.neighbours.nn_descent import RECALL, search_by_descent
from ucl_fast.ops.neighbours.running_search import RunningSearch
from ucl_fast.ops.neighbours.search import neighbours
from ucl_fast.ops.scores import energy, score_logits
from ucl_fast.ops.shaping import quantiles, shape_rows
from ucl_fast.ops.task_confidence import task_confidence

SCORE_LIMIT, DISTANCE_LIMIT = 1e-5, 1e-4  # The operations promise these bounds on their errors.


def score_error(ours: Tensor, exact: Tensor, *_: Tensor) -> Tensor:
    """Returns each score's error: relative above 1, and absolute below."""
    return (ours - exact).abs() / exact.abs().clamp_min(1)


class Case(NamedTuple):
    """Describes one check. `ours` and `plain` both take the `inputs`."""

    name: str
    inputs: tuple[Tensor, ...]
    ours: Callable[..., Any]
    plain: Callable[..., Any]
    limit: float = SCORE_LIMIT
    errors: Callable[..., Tensor] = score_error
    """Returns the errors, given our answer, the right one and the inputs, in CPU float64."""
    on_gpu: bool = True
    """Says whether the case also runs on accelerators, and not only on the CPU."""


def _plain_scores(z: Tensor) -> Tensor:
    """Returns max softmax, energy, entropy and max logit, stacked."""
    log_p = z.log_softmax(1)
    p = log_p.exp()
    return torch.stack([p.amax(1), -z.logsumexp(1), -(p * log_p).sum(1), z.amax(1)])


def _our_scores(z: Tensor) -> Tensor:
    names = "max_softmax", "energy", "entropy", "max_logit"
    return torch.stack([*score_logits(z, names).values()])


def _plain_task_confidence(z: Tensor, norms: Tensor) -> Tensor:
    """Returns the task confidence, for tasks of ten classes."""
    p = (z / norms).softmax(1)
    top, winner = p.max(1)
    in_task = p.view(len(z), -1, 10)[torch.arange(len(z), device=z.device), winner // 10]
    return top / (
        torch.special.entr(in_task / in_task.sum(1, keepdim=True)).sum(1) / math.log(10) + 1e-5
    )


def _plain_generalised_entropy(z: Tensor) -> Tensor:
    p = z.softmax(1).clamp(PROBABILITY_FLOOR, 1 - PROBABILITY_FLOOR)
    return (p * (1 - p)).pow(0.1).mean(1)


def _plain_sharpen(x: Tensor, kept: int = 100) -> Tensor:
    top, places = x.topk(kept)
    return torch.zeros_like(x).scatter(1, places, top * (x.sum(1) / top.sum(1)).exp()[:, None])


def _plain_quantile(z: Tensor, fraction: float = 0.9) -> Tensor:
    """Returns each column's quantile. torch.quantile needs float64, which some devices lack."""
    ordered, place = z.sort(0).values, fraction * (len(z) - 1)
    return ordered[math.floor(place)].lerp(ordered[math.ceil(place)], place % 1)


def _plain_nearest(k: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a function that gives each row's k least squared distances to a bank."""
    return lambda x, y: (
        torch.cdist(_widen_half(x), _widen_half(y)).topk(k, largest=False).values.square()
    )


def _widen_half(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float16 else x


def _search_errors(ours: tuple[Tensor, Tensor], exact: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Returns the relative errors of the distances returned, and of those to the rows chosen."""
    indices, distances = (field.view(exact.shape) for field in ours)
    true_distances = (x[:, None] - y[indices]).square().sum(2)
    return (torch.stack([distances, true_distances]) / exact - 1).abs()


def _our_descent(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each row's three nearest others, forcing the search to use NN-descent."""
    search = RunningSearch(queries=x, bank=None, k=3, cosine=False, backend="native")
    sample = torch.arange(100)
    farthest = neighbours(x[sample], 4, x)[1][:, -1:] * (1 + 1e-6)
    search_by_descent(search, sample, farthest, budget=1e5, progress=None)
    return search.lists


def _graph_errors(ours: tuple[Tensor, Tensor], exact: Tensor, x: Tensor) -> Tensor:
    """Returns the distances' relative errors, or the shortfall in recall where that is larger."""
    true_distances = (x[:, None] - x[ours[0]]).square().sum(2)
    recall = (true_distances <= exact[:, -1:] * (1 + DISTANCE_LIMIT)).double().mean()
    return (ours[1] / true_distances - 1).abs().clamp_min(RECALL - recall)


def _plain_lloyd(x: Tensor, k: int = 20) -> Tensor:
    """Returns the inertia after five iterations of Lloyd's algorithm from the first k rows."""
    centroids = x[:k]
    for _ in range(5):
        members = F.one_hot(torch.cdist(x, centroids).argmin(1), k).to(x.dtype)
        centroids = members.T @ x / members.sum(0)[:, None]
    return torch.cdist(x, centroids).amin(1).square().sum()


def _with_gradient(layer: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    """Wraps a layer so that it returns its output and the gradients of its input and weight."""

    def run(x: Tensor, weight: Tensor, output_grad: Tensor) -> tuple[Tensor, ...]:
        x, weight = (value.detach().requires_grad_() for value in (x, weight))
        y = layer(x, weight)
        return y.detach(), *torch.autograd.grad(y, (x, weight), output_grad.to(y.dtype))

    return run


def _layer_errors(ours: tuple[Tensor, ...], exact: tuple[Tensor, ...], *_: Tensor) -> Tensor:
    """Returns each tensor's error as a share of its norm."""
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(ours, exact, strict=True)])


def _our_convolution(x: Tensor, weight: Tensor) -> Tensor:
    layer = Conv3x3(16, 16, 3, padding=1, bias=False, device="meta")
    y: Tensor = torch.func.functional_call(layer, {"weight": weight}, x)
    return y


def _our_batch_norm(x: Tensor, weight: Tensor) -> Tensor:
    """Runs our batch norm in training mode, with `weight` in the autograd graph."""
    norm = nn.BatchNorm2d(16, device=x.device)
    del norm.weight
    norm.weight = weight  # type: ignore[assignment]
    return batch_norm(x, norm, None, False)


def _plain_batch_norm(x: Tensor, weight: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, weight, torch.zeros_like(weight), training=True)


def make_cases(device: torch.device) -> Iterator[Case]:
    """Yields every case, with the same inputs at each call. The inputs are on the CPU."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    z = 3 * draw(10_000, 100)
    yield Case(name="scores, 10,000 x 100", inputs=(z,), ours=_our_scores, plain=_plain_scores)
    yield Case(
        name="scores, 8 x 128,000",
        inputs=(3 * draw(8, 128_000),),
        ours=_our_scores,
        plain=_plain_scores,
    )
    yield Case(
        name="energy, T = 1000",
        inputs=(z,),
        ours=lambda z: energy(z, temperature=1000),
        plain=lambda z: -1000 * (z / 1000).logsumexp(1),
    )
    yield Case(
        name="task confidence",
        inputs=(z, torch.linspace(1, 2, 100)),
        ours=lambda z, norms: task_confidence(z, norms, [10] * 10),
        plain=_plain_task_confidence,
    )
    yield Case(
        name="generalised entropy",
        inputs=(z,),
        ours=generalised_entropy,
        plain=_plain_generalised_entropy,
    )

    steps = (torch.arange(1000)[:, None] + 167 * torch.arange(512)) % 521  # No row has a tie.
    activations = (steps / 521) ** torch.linspace(1, 4, 1000)[:, None]
    yield Case(
        name="shaping",
        inputs=(activations,),
        ours=lambda x: shape_rows(x, 100, "sharpen"),
        plain=_plain_sharpen,
    )
    long_rows = (torch.arange(4)[:, None] + 167 * torch.arange(20_000)) % 20_011 / 20_011
    yield Case(
        name="shaping, long rows",
        inputs=(long_rows,),
        ours=lambda x: shape_rows(x, 7000, "sharpen"),
        plain=lambda x: _plain_sharpen(x, 7000),
    )
    yield Case(
        name="one quantile of all",
        inputs=(z.view(-1, 1),),
        ours=lambda z: quantiles(z.T, [0.9])[:, 0],
        plain=_plain_quantile,
    )
    yield Case(
        name="quantiles",
        inputs=(z,),
        ours=lambda z: quantiles(z.T, [0.9])[:, 0],
        plain=_plain_quantile,
    )

    # The offset exposes a distance that is taken from a product, and so cancels.
    x, y = draw(10_000, 64) + 100, draw(300, 64) + 100
    halves = draw(5000, 384).half(), draw(300, 384).half()
    for name, inputs in (("assign, float32", (x, y)), ("assign, float16", halves)):
        yield Case(
            name=name,
            inputs=inputs,
            ours=assign,
            plain=_plain_nearest(1),
            limit=DISTANCE_LIMIT,
            errors=_search_errors,
        )
    yield Case(
        name="neighbours",
        inputs=(y, x),
        ours=lambda x, y: neighbours(x, 10, y),
        plain=_plain_nearest(10),
        limit=DISTANCE_LIMIT,
        errors=_search_errors,
    )
    yield Case(
        name="neighbour graph",
        inputs=(draw(2000, 8),),
        ours=_our_descent,
        plain=lambda x: _plain_nearest(4)(x, x)[:, 1:],
        limit=DISTANCE_LIMIT,
        errors=_graph_errors,
        on_gpu=False,
    )

    # The first 20 rows come from the 20 clusters, one from each.
    blobs = (5 * draw(20, 64)).repeat(500, 1) + draw(10_000, 64)
    yield Case(
        name="K-means",
        inputs=(blobs,),
        ours=lambda x: kmeans(x, 20, init=x[:20], max_iter=5).inertia,
        plain=_plain_lloyd,
        limit=DISTANCE_LIMIT,
    )
    yield Case(
        name="k-means++",
        inputs=(blobs,),
        ours=lambda x: kmeans(x, 20, n_init=3).inertia,
        plain=_plain_lloyd,
        limit=DISTANCE_LIMIT,
    )
    yield Case(
        name="herding",
        inputs=(draw(500, 64),),
        ours=lambda x: herd(x, 50),
        plain=lambda x: herd_torch(x, 50),
        limit=0,
        on_gpu=False,
    )

    maps, output_grad = (draw(32, 32, 32, 16).permute(0, 3, 1, 2) for _ in range(2))
    yield Case(
        name="convolution",
        inputs=(maps, draw(16, 16, 3, 3), output_grad),
        ours=_with_gradient(_our_convolution),
        plain=_with_gradient(lambda x, weight: F.conv2d(x, weight, padding=1)),
        errors=_layer_errors,
        on_gpu=False,
    )
    # The Triton kernel of batch norm is used only for bfloat16.
    uses_bfloat16 = device.type == "cuda" or choose_backend(None, device) == "triton"
    dtype, limit = (torch.bfloat16, 2.0**-8) if uses_bfloat16 else (torch.float32, SCORE_LIMIT)
    yield Case(
        name="batch norm",
        inputs=(maps.to(dtype), draw(16), output_grad.to(dtype)),
        ours=_with_gradient(_our_batch_norm),
        plain=_with_gradient(_plain_batch_norm),
        limit=limit,
        errors=_layer_errors,
    )
