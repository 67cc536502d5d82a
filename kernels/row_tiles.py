"""Reads rows in tiles, and wide rows in parts, for the kernels that reduce each row.

A row that one program reads takes one launch, of the stage WHOLE. A wider one is split over
programs. Each leaves a few numbers for its part, and a last launch, with a program a row, merges
them. Between the two, a score that needs a second pass over the row has a launch for that.

The tuple `rows` holds a pointer to each row, a mask of the rows that exist, and the column stride.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ucl_fast.kernels import launch
from ucl_fast.kernels.tiles import MOST_PARTS, score_part, score_tile

INF = tl.constexpr(float("inf"))
# NaN has no such constant: Triton would find it unequal to itself, and so changed, at each launch.
LAST = tl.constexpr(2**31 - 1)
WHOLE, FIRST_PASS, SECOND_PASS, MERGE = map(tl.constexpr, range(4))
SIZES = ["n_rows", "class_units", "part_units", "row_units", "class_stride"]
_PARTS = tl.constexpr(MOST_PARTS)
_FIELDS = tl.constexpr(9)  # the most numbers that a part leaves


@triton.jit
def any_of(truths: tl.tensor) -> tl.tensor:
    return tl.max(truths.to(tl.int32)) > 0


@triton.jit
def load_tile(
    rows: tl.tuple,
    first: tl.tensor,
    end: tl.tensor,
    fill: tl.constexpr,
    REAL: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
) -> tl.tensor:
    """Returns COLUMNS values of each row from `first` on, with `fill` from `end` on.

    A row is loaded in STEPS pieces, which all go to the same few threads. So a reduction along it
    needs few shuffles, and few threads repeat the work that is done once a row.
    """
    starts, live, stride = rows
    WIDTH: tl.constexpr = COLUMNS // STEPS
    columns = first + tl.arange(0, STEPS)[:, None, None] * WIDTH + tl.arange(0, WIDTH)
    at = starts[None, :, None] + columns.to(tl.int64) * stride
    pieces = tl.load(at, live[None, :, None] & (columns < end), fill)
    return tl.reshape(tl.permute(pieces, 1, 0, 2), starts.shape[0], COLUMNS).to(REAL)


@triton.jit
def program_part(
    class_units: tl.int32,
    part_units: tl.int32,
    STAGE: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns this program's rows, and where its part of them begins and ends."""
    program, begin, end = tl.program_id(0), 0, class_units
    if STAGE == FIRST_PASS or STAGE == SECOND_PASS:  # noqa: SIM109 - Triton has no `in`
        n_parts = tl.cdiv(class_units, part_units)
        program, begin = program // n_parts, program % n_parts * part_units
        end = tl.minimum(end, begin + part_units)
    return program.to(tl.int64) * ROWS + tl.arange(0, ROWS), begin * UNIT, end * UNIT


@triton.jit
def store_part(parts: tl.tensor, first_field: tl.constexpr, fields: tl.tuple) -> None:
    """Stores this part's numbers for a later launch. A split row is alone in its tile."""
    at = parts + tl.program_id(0).to(tl.int64) * _FIELDS + first_field + tl.arange(0, 1)
    for field in tl.static_range(len(fields)):
        tl.store(at + field, fields[field])


@triton.jit
def load_parts(row: tl.tuple, field: tl.constexpr, fill: tl.constexpr) -> tl.tensor:
    """Returns one number of each of a row's parts, in float64, with `fill` after the last."""
    parts, index, n_parts = row
    places = tl.arange(0, _PARTS)[None, :]
    at = parts + (index[:, None] * n_parts + places) * _FIELDS + field
    return tl.load(at, places < n_parts, fill)


def launch_on_rows(
    kernel: Any, logits: Tensor, *args: Any, passes: int, in_double: bool, **constants: Any
) -> None:
    """Runs each stage of a kernel that takes the logits, their parts, the SIZES, and `args`."""
    n_rows, n_classes = logits.shape
    unit = launch.alignment(logits.itemsize, n_classes, logits.stride(0))
    is_dense = logits.stride(1) == 1
    tile, part = score_tile(n_classes, in_double, unit if is_dense else 1), score_part(n_classes)
    sizes = n_rows, n_classes // unit, part // unit, logits.stride(0) // unit, logits.stride(1)
    constants |= {
        "REAL": tl.float64 if in_double else tl.float32,
        "UNIT": unit,
        "DENSE": is_dense,
        "ROWS": tile.rows,
        "CLASSES": tile.classes,
        "STEPS": tile.steps,
        "NARROW": tile.narrow,
        "num_warps": tile.num_warps,
    }
    parts, programs = None, {WHOLE.value: -(-n_rows // tile.rows)}
    if (n_parts := -(-n_classes // part)) > 1:
        parts = logits.new_empty(n_rows, n_parts, _FIELDS.value, dtype=torch.float64)
        programs = {stage.value: n_rows * n_parts for stage in (FIRST_PASS, SECOND_PASS)[:passes]}
        programs[MERGE.value] = n_rows
    for stage, count in programs.items():
        launch.launch(kernel, count, logits, parts, *sizes, *args, STAGE=stage, **constants)
