"""Runs a decoded kernel on CPU tensors, and reports its faults and its counts."""

import ctypes
import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from ptx.build import HERE, build
from ptx.decode import Kernel

Order = Literal["forward", "reverse", "shuffled"]
_ORDERS = {"forward": 0, "reverse": 1, "shuffled": 2}
_NOISE = {"none": 0, "up": 1, "down": -1, "mixed": 2}
# By their numbers in state.h. A fault stops the launch, and a race does not.
_FAULTS = {
    1: "out of bounds",
    2: "misaligned",
    3: "uninitialised value",
    4: "divergent barrier or warp operation",
    5: "endless loop",
}
_RACES = {6: "race between warps", 7: "race between programs"}
_TALLY = ["runs", "bytes", "sectors", "fault", "program", "address", "other_row"]
_SPAN = ["address", "data", "size", "log2_element", "loaded"]
_SPAN_BITS = 40  # the kernel sees the tensors 2^40 bytes apart, so no stray access meets another


class KernelFault(Exception):
    """The kernel did something whose result a GPU does not define."""


@dataclass
class Settings:
    """The choices that a GPU is free to make."""

    warp_order: Order = "shuffled"
    program_order: Order = "shuffled"
    seed: int = 0
    noise: Literal["none", "up", "down", "mixed"] = "mixed"
    """The side to which approximate instructions err, by as much as the PTX ISA allows."""
    truncate: bool = True
    """Whether tensor cores cut their sums off, or round them."""
    raise_on_race: bool = True
    budget: int = 2_000_000_000
    """The warp instructions after which a program counts as endless."""


@dataclass
class Launch:
    """The counts of one launch. An instruction counts once for each warp that runs it."""

    name: str
    programs: int
    warps: int
    instructions: Counter[str]
    """By opcode."""
    bytes: Counter[str]
    """Of global memory that lanes asked for, by "ld", "st", "cp" or "atom"."""
    sectors: Counter[str]
    """The same in sectors of 32 bytes, each counted once in an instruction."""
    loaded: dict[str, int]
    """The bytes that lanes read from each tensor, by its argument's name."""
    distinct_bytes: int
    """In all the sectors that were touched: what a perfect cache would move."""

    def count(self, *words: str) -> int:
        """Returns the instructions whose opcode has any of these words, such as "bar" or "mma"."""
        return sum(n for opcode, n in self.instructions.items() if {*words} & {*opcode.split(".")})

    @property
    def float64(self) -> int:
        """The float64 instructions, counted for each of a warp's 32 lanes. Moves take no part."""
        moves = "ld", "st", "mov", "selp"
        return 32 * sum(
            n
            for opcode, n in self.instructions.items()
            if "f64" in (words := opcode.split(".")) and words[0] not in moves
        )


class _Memory:
    """The kernel's view of its tensors: a span for each, or one for those that overlap."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.tensors = {k: x for k, x in arguments.items() if isinstance(x, torch.Tensor)}
        spans: list[dict[str, int]] = []
        for data, size, element in sorted(_extent(x) for x in self.tensors.values() if x.numel()):
            if spans and data < (last := spans[-1])["data"] + last["size"]:
                last["size"] = max(last["size"], data + size - last["data"])
                last["log2_element"] = min(last["log2_element"], element)
            else:
                # In the middle of its range, and as aligned as the tensor is.
                address = (2 * len(spans) + 3 << _SPAN_BITS - 1) + data % 64
                spans.append(dict(zip(_SPAN, (address, data, size, element, 0), strict=True)))
        self._spans = spans
        self.table = np.array([[*span.values()] for span in spans], np.int64)

    def bits_of(self, argument: Any) -> int:
        """Returns the value that the kernel gets for a tensor, an integer or packed bytes."""
        if isinstance(argument, bytes):
            return int.from_bytes(argument, "little")
        if not isinstance(argument, torch.Tensor):
            return int(argument) % 2**64
        for span in self._spans:
            if 0 <= (offset := argument.data_ptr() - span["data"]) < span["size"]:
                return span["address"] + offset
        return 0

    def loaded(self) -> dict[str, int]:
        numbers = {name: self.bits_of(x) >> _SPAN_BITS for name, x in self.tensors.items()}
        return {name: int(self.table[n - 1, -1]) if n else 0 for name, n in numbers.items()}

    def describe(self, address: int) -> str:
        for name, tensor in self.tensors.items():
            start = self.bits_of(tensor)
            if start and start >> _SPAN_BITS == address >> _SPAN_BITS:
                return f" at byte {address - start} of `{name}` {tuple(tensor.shape)}"
        return f" at {'address' if address >> 32 else 'shared address'} {address}" * bool(address)


def _extent(x: torch.Tensor) -> tuple[int, int, int]:
    """Returns the address, the bytes from the first element to the last, and log2 of one's size."""
    if not x.is_cpu:
        raise TypeError(f"expected CPU tensors, and got one on {x.device}")
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), (last + 1) * x.itemsize, x.itemsize.bit_length() - 1


@functools.cache
def _machine() -> ctypes.CDLL:
    machine = build((HERE / "machine.cpp").read_text(), "c++")
    machine.run.argtypes, machine.run.restype = [ctypes.c_void_p], ctypes.c_int64
    return machine


def run(
    kernel: Kernel,
    grid: tuple[int, int, int],
    warps: int,
    shared_bytes: int,
    arguments: dict[str, Any],
    settings: Settings,
) -> Launch:
    """Runs the kernel. Parameters beyond the `arguments` are null.

    Raises:
        KernelFault: With the source line and the instruction of the first few faults.
    """
    memory = _Memory(arguments)
    values = [memory.bits_of(argument) for argument in arguments.values()]
    values += [0] * (len(kernel.parameters) - len(values))
    constants = np.array([0] * 5 + [*grid, 32 * warps, *values, *kernel.literals], np.uint64)
    tallies = np.zeros(len(kernel.code), [(name, np.int64) for name in _TALLY])
    tables = kernel.code, kernel.operands, tallies, memory.table, constants
    job = np.array(  # the fields of Job in state.h
        [
            *(table.ctypes.data for table in tables),
            *(len(memory.table), len(constants), kernel.n_registers, warps, shared_bytes, *grid),
            *(_ORDERS[settings.warp_order], _ORDERS[settings.program_order], settings.seed),
            *(_NOISE[settings.noise], settings.truncate, settings.budget),
        ],
        np.int64,
    )
    distinct_sectors = _machine().run(job.ctypes.data)
    _raise_faults(kernel, tallies, memory, settings.raise_on_race)

    def by_opcode(column: str, key: Any) -> Counter[str]:
        totals = np.bincount(kernel.opcode_numbers, tallies[column][kernel.first_rows])
        counts = Counter[str]()
        for number in totals.nonzero()[0]:
            counts[key(kernel.opcodes[number])] += int(totals[number])
        return counts

    return Launch(
        name=kernel.name,
        programs=grid[0] * grid[1] * grid[2],
        warps=warps,
        instructions=by_opcode("runs", str),
        bytes=by_opcode("bytes", lambda opcode: opcode.partition(".")[0]),
        sectors=by_opcode("sectors", lambda opcode: opcode.partition(".")[0]),
        loaded=memory.loaded(),
        distinct_bytes=32 * distinct_sectors,
    )


def _raise_faults(kernel: Kernel, tallies: np.ndarray, memory: _Memory, races_too: bool) -> None:
    faults, races = [], []
    for row in tallies["fault"].nonzero()[0]:
        fault, program, address, other_row = (int(tallies[row][name]) for name in _TALLY[3:])
        text = f"{kernel.name}, program {program}: {(_FAULTS | _RACES)[fault]}"
        text += f"{memory.describe(address)}, in {kernel.places[row]}"
        if fault in _RACES:
            races.append(f"{text} against {kernel.places[other_row]}")
        else:
            faults.append(text)
    if faults or (races and races_too):
        raise KernelFault("\n".join((faults + races)[:5]))
