"""Shapes rows by their largest values, and finds quantiles, by selection and with no sort.

Nothing here has a gradient. A row that is not finite gives NaN.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from ucl_fast.ops import backends
from ucl_fast.ops.backends import Backend, choose_backend
from ucl_fast.ops.devices import move_to, to_float64, widest_float
from ucl_fast.ops.inputs import as_rows, check_real, result_dtype, row_blocks
from ucl_fast.ops.operators import is_transformed

# A rule's index here is its number in the kernels.
RULES = ("prune", "binarise", "sharpen", "scale", "ratio")


def check_fraction(value: object, name: str) -> float:
    """Returns `value` as a float, after checking that it is from 0 to 1."""
    fraction = check_real(value, name, zero=True)
    if fraction > 1:
        raise ValueError(f"{name} is {value}; expected a fraction from 0 to 1, not a percentage")
    return fraction


def shape_rows(
    rows: Tensor, kept: int | Tensor, rule: str, *, pixels: int = 1, backend: Backend | None = None
) -> Tensor:
    """Shapes each row by its `kept` largest values. Of equal values, the first are kept.

    With r the sum of the row over the sum of the kept values, the rules are:

    - "prune" sets the other values to zero.
    - "binarise" prunes, and the kept values share the row's sum equally.
    - "sharpen" prunes, and multiplies by exp(r).
    - "scale" multiplies the whole row by exp(r).
    - "ratio" returns r alone, as (n, 1), with negative values counted as zero.

    Args:
        rows: The activations, (n, d).
        kept: How many values to keep, from 1 to d: one count, or one for each row.
        rule: One of the rules above.
        pixels: Each run of this many shaped values is averaged, which gives (n, d / pixels).
        backend: The implementation to run, as for `choose_backend`.
    """
    x = as_rows(rows, "rows")
    n, d = x.shape
    if rule not in RULES:
        raise ValueError(f"rule is {rule!r}; expected one of {', '.join(RULES)}")
    if pixels < 1 or d % pixels:
        raise ValueError(f"pixels is {pixels}; expected a divisor of the {d} values in a row")
    if not isinstance(kept, Tensor) and not 1 <= kept <= d:
        raise ValueError(f"kept is {kept}; expected 1 to {d}")
    if is_transformed(x):
        return shape_torch(x, kept, rule, pixels).to(result_dtype(x.dtype))
    chosen = choose_backend(backend, x.device)
    output = x.new_empty(n, 1 if rule == "ratio" else d // pixels, dtype=result_dtype(x.dtype))
    if not isinstance(kept, Tensor):
        counts = torch.full((n,), kept, device=x.device)
    elif kept.shape != (n,) or ((kept < 1) | (kept > d)).any():
        raise ValueError(f"kept is {kept}; expected {n} counts from 1 to {d}")
    else:
        counts = kept.to(x.device, torch.int64).contiguous()
    if chosen == "torch":
        for block in row_blocks(n, d):
            block_kept = counts[block] if isinstance(kept, Tensor) else kept
            output[block] = shape_torch(x[block], block_kept, rule, pixels)
    elif chosen == "native":
        backends.native.shape(
            to_dlpack(x),
            to_dlpack(counts),
            RULES.index(rule),
            to_dlpack(output),
            torch.get_num_threads(),
        )
    else:
        from ucl_fast.kernels.shaping import shape as kernel

        kernel(x, counts, RULES.index(rule), output)
    return output


def shape_torch(rows: Tensor, kept: int | Tensor, rule: str, pixels: int = 1) -> Tensor:
    """Shapes the rows in float64. This is the reference."""
    x = rows.to(widest_float(rows))
    is_finite = (x * 0).sum(1, keepdim=True) == 0
    x = x.clamp_min(0) if rule == "ratio" else x
    if isinstance(kept, Tensor):
        kept = kept[:, None]
        bound = x.sort(1, descending=True).values.gather(1, kept - 1)
    else:
        bound = x.topk(kept).values[:, -1:]
    above, ties = x > bound, x == bound
    keeps = above | (ties & (ties.long().cumsum(1) + above.long().sum(1, keepdim=True) <= kept))
    total, pruned = x.sum(1, keepdim=True), x * keeps
    ratio = total / pruned.sum(1, keepdim=True)
    if rule == "ratio":
        return torch.where(is_finite, ratio, math.nan)
    if rule == "prune":
        shaped = pruned
    elif rule == "binarise":
        shaped = total / kept * keeps
    else:
        shaped = x * ratio.exp()
        shaped = shaped if rule == "scale" else torch.where(keeps, shaped, 0)
    return torch.where(is_finite, shaped.unflatten(1, (-1, pixels)).mean(2), math.nan)


def quantiles(
    rows: Tensor, fractions: Sequence[float], *, backend: Backend | None = None
) -> Tensor:
    """Returns each row's quantiles, (n, len(fractions)), interpolated linearly as in NumPy."""
    x = as_rows(rows, "rows")
    d = x.shape[1]
    positions = [check_fraction(fraction, "a fraction") * (d - 1) for fraction in fractions]
    ranks = [
        d - round_to(position) for position in positions for round_to in (math.ceil, math.floor)
    ]
    high, low = to_float64(_select_ranks(x, ranks, backend)).unflatten(1, (-1, 2)).unbind(2)
    between = low.lerp(high, low.new_tensor([position % 1 for position in positions]))
    return move_to(between.to(result_dtype(x.dtype)), x.device)


def _select_ranks(x: Tensor, ranks: list[int], backend: Backend | None) -> Tensor:
    """Returns each row's values of the given ranks, (n, len(ranks)). Rank 1 is the largest."""
    chosen = "torch" if is_transformed(x) else choose_backend(backend, x.device)
    if chosen == "torch":
        return torch.cat([ranked_torch(x[block], ranks) for block in row_blocks(*x.shape)])
    output = x.new_empty(len(x), len(ranks), dtype=result_dtype(x.dtype))
    wanted = torch.tensor(ranks, dtype=torch.int64, device=x.device)
    if chosen == "native":
        backends.native.ranked(
            to_dlpack(x), to_dlpack(wanted), to_dlpack(output), torch.get_num_threads()
        )
    else:
        from ucl_fast.kernels.quantiles import ranked as kernel

        kernel(x, wanted, output)
    return output


def ranked_torch(rows: Tensor, ranks: list[int]) -> Tensor:
    """Returns each row's values of the given ranks, by a sort. This is the reference."""
    values = rows.sort(1).values[:, [-rank for rank in ranks]]
    return torch.where(rows.isfinite().all(1, keepdim=True), values, math.nan)
