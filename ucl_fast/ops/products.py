"""Computes matrix products of which only a part is needed, for less than the whole costs."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.ops.backends import Backend
from ucl_fast.ops.devices import float64_device
from ucl_fast.ops.inputs import row_blocks
from ucl_fast.ops.neighbours.search import NeighbourBank, neighbours

# A value that is appended to rows is spread over this many columns. In one large column, it would
# leave the search's int8 codes few digits for the others.
LIFT_COLUMNS = 64
_BLOCK_ROWS = 4096
_PANEL_COLUMNS = 256  # A symmetric product takes this many columns at a time.
# With fewer rows or outputs than these, preparing a search costs more than it saves.
_LEAST_ROWS, _LEAST_OUTPUTS = 1024, 256


def lift_to_unit_length(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns unit rows that turn a largest inner product into a nearest neighbour, and the scale.

    The rows are divided by the scale, which is the longest one's length, and get LIFT_COLUMNS more
    columns that bring each to length 1. For a query with 0 in those columns, the nearest of the
    results is the row with the largest inner product.
    """
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    longest = lengths.max().clamp_min(torch.finfo(rows.dtype).tiny)
    rest = ((1 - (lengths / longest).square()).clamp_min(0) / LIFT_COLUMNS).sqrt()
    return torch.cat([rows / longest, rest.expand(-1, LIFT_COLUMNS)], 1), longest


def linear_argmax(
    rows: Tensor, weight: Tensor, bias: Tensor, *, backend: Backend | None = None
) -> Tensor:
    """Returns the argmax of a linear layer for each row.

    For a large layer on the CPU, a neighbour search finds it without the whole product.
    """
    if torch.compiler.is_compiling():
        return F.linear(rows, weight, bias).argmax(1)
    is_worth_searching = rows.is_cpu and len(rows) >= _LEAST_ROWS and len(weight) >= _LEAST_OUTPUTS
    # The bias becomes a weight on constant extra features. Those have the length `bias_scale`,
    # which makes that weight about as large as the others.
    bias_scale = (bias.abs().max() / weight.norm(dim=1).max()).clamp_min(1e-12)
    if not (is_worth_searching and 0 < weight.abs().max() < torch.inf and bias_scale.isfinite()):
        return torch.cat(
            [F.linear(part, weight, bias).argmax(1) for part in rows.split(_BLOCK_ROWS)]
        )
    bias_weights = (bias[:, None] / bias_scale * LIFT_COLUMNS**-0.5).expand(-1, LIFT_COLUMNS)
    bank = NeighbourBank(lift_to_unit_length(torch.cat([weight, bias_weights], 1))[0])
    queries, found = rows.new_zeros(_LEAST_ROWS, bank.rows.shape[1]), []
    for part in rows.split(_LEAST_ROWS):
        # At length 1, a query's distances round no worse than its products would.
        shrink = torch.linalg.vector_norm(part, dim=1, keepdim=True).hypot(bias_scale).reciprocal()
        block = queries[: len(part)]
        torch.mul(part, shrink, out=block[:, : -2 * LIFT_COLUMNS])
        block[:, -2 * LIFT_COLUMNS : -LIFT_COLUMNS] = bias_scale * shrink * LIFT_COLUMNS**-0.5
        found.append(neighbours(block, 1, bank, backend=backend)[0][:, 0])
    return torch.cat(found)


def products_with_chosen(rows: Tensor, vectors: Tensor, chosen: Tensor) -> Tensor:
    """Returns the inner product of each row i with `vectors[chosen[i]]`."""
    if torch.compiler.is_compiling():
        return (rows * vectors[chosen]).sum(1)
    parts = row_blocks(len(rows), 8 * rows.shape[1])  # small enough to stay in the cache
    return torch.cat([vectors.index_select(0, chosen[at]).mul_(rows[at]).sum(1) for at in parts])


def add_gram(total: Tensor, rows: Tensor) -> None:
    """Adds rows^T rows to the symmetric `total`, for little over half of the product's work."""
    for first in range(0, rows.shape[1], _PANEL_COLUMNS):
        last = first + _PANEL_COLUMNS
        panel = (rows[:, first:last].T @ rows[:, first:]).to(total.device)
        total[first:last, first:] += panel
        total[last:, first:last] += panel[:, _PANEL_COLUMNS:].T


def second_moment(rows: Tensor, origin: Tensor | float = 0.0) -> Tensor:
    """Returns the mean of (x - origin)(x - origin)^T over the rows x, in float64.

    The rows are centred before they are multiplied, or else their mean would use up the digits.
    """
    device, centre = float64_device(rows.device), rows.mean(0)
    total = torch.zeros(len(centre), len(centre), dtype=torch.float64, device=device)
    mean_error = total.new_zeros(len(centre))  # what rounding left of the mean
    for part in rows.split(_BLOCK_ROWS):
        centred = part - centre
        add_gram(total, centred)
        mean_error += centred.sum(0).to(device) / len(rows)
    mean = centre.to(device).double() + mean_error - origin
    return total.div_(len(rows)).addr_(mean, mean).addr_(mean_error, mean_error, alpha=-1)
