"""Matrix products of which only a part is needed."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import float64_device
from ucl_fast.ops.inputs import row_blocks
from ucl_fast.ops.neighbours.search import NeighbourBank, neighbours

LIFT = 64  # one large column would leave the search's int8 codes few digits for the others
_BLOCK = 4096  # rows at a time
_PANEL = 256  # columns at a time, in a symmetric product
_LEAST_ROWS, _LEAST_OUTPUTS = 1024, 256  # with fewer, preparing a search costs more than it saves


def lifted(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The rows over the longest's length, with LIFT columns that bring each to 1; and that length.

    For a query with 0 in those columns, the nearest of these has the largest inner product.
    """
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    longest = lengths.max().clamp_min(torch.finfo(rows.dtype).tiny)
    rest = ((1 - (lengths / longest).square()).clamp_min(0) / LIFT).sqrt()
    return torch.cat([rows / longest, rest.expand(-1, LIFT)], 1), longest


def largest_output(
    rows: Tensor, weight: Tensor, bias: Tensor, *, backend: Backend | None = None
) -> Tensor:
    """The argmax of a linear layer for each row. A search finds it without the whole product."""
    if torch.compiler.is_compiling():
        return F.linear(rows, weight, bias).argmax(1)
    suits = rows.is_cpu and len(rows) >= _LEAST_ROWS and len(weight) >= _LEAST_OUTPUTS
    # The bias becomes a weight, of the others' size, on further features of this length.
    level = (bias.abs().max() / weight.norm(dim=1).max()).clamp_min(1e-12)
    if not (suits and 0 < weight.abs().max() < torch.inf and level.isfinite()):
        return torch.cat([F.linear(part, weight, bias).argmax(1) for part in rows.split(_BLOCK)])
    shared = (bias[:, None] / level * LIFT**-0.5).expand(-1, LIFT)
    bank = NeighbourBank(lifted(torch.cat([weight, shared], 1))[0])
    queries, found = rows.new_zeros(_LEAST_ROWS, bank.rows.shape[1]), []
    for part in rows.split(_LEAST_ROWS):
        # At length 1, a query's distances round no worse than its products would.
        shrink = torch.linalg.vector_norm(part, dim=1, keepdim=True).hypot(level).reciprocal()
        block = queries[: len(part)]
        torch.mul(part, shrink, out=block[:, : -2 * LIFT])
        block[:, -2 * LIFT : -LIFT] = level * shrink * LIFT**-0.5
        found.append(neighbours(block, 1, bank, backend=backend)[0][:, 0])
    return torch.cat(found)


def chosen_products(rows: Tensor, vectors: Tensor, chosen: Tensor) -> Tensor:
    """Each row's inner product with vectors[chosen]."""
    if torch.compiler.is_compiling():
        return (rows * vectors[chosen]).sum(1)
    parts = row_blocks(len(rows), 8 * rows.shape[1])  # small enough to stay in the cache
    return torch.cat([vectors.index_select(0, chosen[at]).mul_(rows[at]).sum(1) for at in parts])


def add_gram(total: Tensor, rows: Tensor) -> None:
    """Adds rows^T rows to the symmetric `total`, for little over half of the product's work."""
    for first in range(0, rows.shape[1], _PANEL):
        last = first + _PANEL
        panel = (rows[:, first:last].T @ rows[:, first:]).to(total.device)
        total[first:last, first:] += panel
        total[last:, first:last] += panel[:, _PANEL:].T


def second_moment(rows: Tensor, origin: Tensor | float = 0.0) -> Tensor:
    """The mean of (x - origin)(x - origin)^T, in float64.

    The product is of centred rows, or else their mean would use up the digits.
    """
    device, centre = float64_device(rows.device), rows.mean(0)
    total = torch.zeros(len(centre), len(centre), dtype=torch.float64, device=device)
    drift = total.new_zeros(len(centre))  # what rounding left of the mean
    for part in rows.split(_BLOCK):
        centred = part - centre
        add_gram(total, centred)
        drift += centred.sum(0).to(device) / len(rows)
    mean = centre.to(device).double() + drift - origin
    return total.div_(len(rows)).addr_(mean, mean).addr_(drift, drift, alpha=-1)
