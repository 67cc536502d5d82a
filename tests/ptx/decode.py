"""Turns a kernel's statements into the tables that machine.cpp runs."""

import re
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from ptx.arithmetic import TYPE, lane_function
from ptx.parse import Statement, Unsupported, parse

# state.h has the same kinds, in the same order.
Kind = IntEnum(
    "Kind",
    "LANES SELECT AND NOTHING BRANCH EXIT BARRIER LOAD STORE ATOMIC SHUFFLE REDUX VOTE LOAD_MATRIX"
    " STORE_MATRIX MMA WGMMA COPY COMMIT WAIT",
    start=0,
)
# These are the first registers. The machine fills the first five, and the launch the others.
SPECIAL = ["%tid.x", "%laneid", "%ctaid.x", "%ctaid.y", "%ctaid.z"]
SPECIAL += ["%nctaid.x", "%nctaid.y", "%nctaid.z", "%ntid.x"]
_SCRATCH = "_first", "_second"  # registers of our own, for statements that take several steps
_SHARED_BASE = 1024
_NAN_OF_ANY_TYPE = 0x7FF77FF7
# Memory is sequentially consistent here and has no caches, so these change nothing.
_HINTS = re.compile(
    r"volatile|weak|relaxed|acquire|release|acq_rel|sys|gpu|cta|c[agsv]|L[12]::evict_\w+"
)
_NO_EFFECT = re.compile(r"bar\.warp\.sync|fence\..*|membar\..*|wgmma\.fence\.sync\.aligned")
_SHUFFLES, _VOTES = ["up", "down", "bfly", "idx"], ["ballot", "any", "all"]


@dataclass
class Instruction:
    """One step of the machine. state.h says what `size`, `offset` and `mode` are for each kind."""

    kind: Kind
    outputs: list[str]
    inputs: list[str]
    shared: bool = False
    size: int = 0
    offset: int = 0
    mode: int = 0
    function: int = 0
    """The address of the C function that computes its lanes."""


class Kernel:
    """A decoded kernel. `code` has a row for each instruction, and `places` describes each row."""

    def __init__(self, ptx: str) -> None:
        entry = parse(ptx)
        self.name, self.parameters = entry.name, entry.parameters
        instructions: list[Instruction] = []
        sources: list[Statement] = []
        first_rows = []
        for statement in entry.statements:
            try:
                steps = _decode(statement.opcode, statement.operands)
            except Unsupported as error:
                raise Unsupported(f"{self.name}: {error}, in {statement.place}") from None
            first_rows.append(len(instructions))
            instructions += steps
            sources += [statement] * len(steps)
        for instruction, statement in zip(instructions, sources, strict=True):
            if instruction.kind == Kind.BRANCH:
                instruction.offset = first_rows[entry.labels[statement.operands[0]]]
        _find_joins(instructions, sources)
        self._link(instructions, sources, entry.registers)
        self.places = [statement.place for statement in sources]
        # A statement is counted by its first row.
        opcodes, self.opcode_numbers = np.unique(
            [statement.opcode for statement in entry.statements], return_inverse=True
        )
        self.opcodes: list[str] = opcodes.tolist()
        self.first_rows = np.array(first_rows)

    def _link(
        self, instructions: list[Instruction], sources: list[Statement], declared: set[str]
    ) -> None:
        """Numbers the registers and fills the tables. Parameters and literals get registers too."""
        used = dict.fromkeys(name for step in instructions for name in step.outputs + step.inputs)
        used |= dict.fromkeys(statement.guard for statement in sources if statement.guard)
        literals = {name: value for name in used if (value := _number(name)) is not None}
        # LLVM fills the unused parts of a packed word from registers that it never writes.
        written = {name for step in instructions for name in step.outputs}
        for step, statement in zip(instructions, sources, strict=True):
            if _packs(statement):
                fillers = [name for name in step.inputs if name not in written]
                literals = dict.fromkeys(fillers, _NAN_OF_ANY_TYPE) | literals
        numbers = {name: i for i, name in enumerate([*SPECIAL, *self.parameters, *literals])}
        known = {*_SCRATCH, "_", *declared}
        for name in [name for name in used if name not in numbers]:
            if name not in known and name.rstrip("0123456789") not in known:
                raise Unsupported(f"{self.name}: unknown operand {name}")
            numbers[name] = len(numbers)
        rows, operands = [], []
        for step, statement in zip(instructions, sources, strict=True):
            guard = numbers.get(statement.guard, -1), statement.negated
            registers = len(step.outputs), len(step.inputs), len(operands)
            fields = step.shared, step.size, step.offset, step.mode, step.function
            rows.append([step.kind, *guard, *registers, *fields])
            operands += [numbers[name] for name in step.outputs + step.inputs]
        self.literals, self.n_registers = [*literals.values()], len(numbers)
        self.code = np.array(rows, np.int64)
        self.operands = np.array(operands + [0] * 4, np.int32)  # a function is given four inputs


def _number(text: str) -> int | None:
    """Returns the bits of a literal, or None for a register."""
    if text[0] == "%":
        return None
    if text == "global_smem":
        return _SHARED_BASE
    if re.fullmatch(r"0[fd][0-9A-Fa-f]{8,16}", text):
        return int(text[2:], 16)
    found = re.fullmatch(r"(-?(0[xX][0-9A-Fa-f]+|\d+))U?", text)
    return int(found[1], 0) % 2**64 if found else None


def _packs(statement: Statement) -> bool:
    name = statement.opcode.partition(".")[0]
    return name == "prmt" or (name == "mov" and statement.operands[1].startswith("{"))


def _names(operand: str) -> list[str]:
    return operand.strip("{}").split(",")


def _address(operand: str) -> tuple[str, int]:
    base, _, offset = operand.strip("[]").partition("+")
    return base, int(offset or "0", 0)


def _decode(opcode: str, operands: list[str]) -> list[Instruction]:
    name, *words = opcode.split(".")
    if _NO_EFFECT.fullmatch(opcode):
        return [Instruction(Kind.NOTHING, [], [])]
    if opcode in ("bra", "bra.uni"):
        return [Instruction(Kind.BRANCH, [], [])]
    if opcode in ("ret", "exit"):
        return [Instruction(Kind.EXIT, [], [])]
    if opcode in ("bar.sync", "barrier.sync") and operands == ["0"]:
        return [Instruction(Kind.BARRIER, [], [])]
    if opcode.startswith("ld.param") and "+" not in operands[1]:
        return [_by_lane(f"cvt.{words[-1]}.{words[-1]}", operands[0], operands[1].strip("[]"))]
    if name in ("ld", "st", "atom", "red"):
        return [_memory_access(name, words, operands)]
    if name in ("shfl", "redux", "vote"):
        return [_exchange(opcode, operands)]
    if name in ("ldmatrix", "stmatrix", "mma", "wgmma", "cp"):
        return [_matrix_or_copy(opcode, operands)]
    if name == "mov" and operands[1].startswith("{"):
        parts = _names(operands[1])
        return [_by_lane(f"pack.{len(parts)}.{words[0]}", operands[0], *parts)]
    if name == "mov" and operands[0].startswith("{"):
        parts = _names(operands[0])
        bits = int(words[0][1:]) // len(parts)
        return [_by_lane("shr.u64", to, operands[1], str(i * bits)) for i, to in enumerate(parts)]
    if name == "setp" and words[-1].endswith("x2"):
        return _compare_halves(opcode.removesuffix("x2"), operands)
    return [_by_lane(opcode, *operands or [""])]


def _by_lane(opcode: str, output: str, *inputs: str) -> Instruction:
    function, n_inputs = lane_function(opcode)
    if n_inputs != len(inputs):
        raise Unsupported(f"{opcode} should read {n_inputs} operands")
    # These two can have a defined result although an input is undefined.
    kinds = {"selp": Kind.SELECT, "and.pred": Kind.AND}
    kind = kinds.get(opcode, kinds.get(opcode.partition(".")[0], Kind.LANES))
    return Instruction(kind, [output], [*inputs], function=function)


def _compare_halves(opcode: str, operands: list[str]) -> list[Instruction]:
    steps = []
    for half, output in enumerate(operands[0].split("|")):
        for scratch, pair in zip(_SCRATCH, operands[1:], strict=True):
            steps.append(_by_lane("shr.u32", scratch, pair, str(16 * half)))
        steps.append(_by_lane(opcode, output, *_SCRATCH))
    return steps


def _memory_access(name: str, words: list[str], operands: list[str]) -> Instruction:
    *words, element = (w.removesuffix("::cta") for w in words if not _HINTS.fullmatch(w))
    space, *operation = (word for word in words if word not in ("v2", "v4"))
    kind = {"ld": Kind.LOAD, "st": Kind.STORE}.get(name, Kind.ATOMIC)
    is_atomic, has_result = kind == Kind.ATOMIC, name in ("ld", "atom")
    is_known = space in ("global", "shared") and TYPE.fullmatch(element)
    if not is_known or len(operation) != is_atomic:
        raise Unsupported("unknown kind of memory access")
    address, *stored = operands[has_result:]
    values = [register for operand in stored for register in _names(operand)]
    if is_atomic and len(values) > 1:
        raise Unsupported("unknown kind of atomic")
    base, offset = _address(address)
    return Instruction(
        kind,
        _names(operands[0]) if has_result else [],
        [base, *values],
        shared=space == "shared",
        size=4 if element.endswith("x2") else int(element.lstrip("bsuf")) // 8,
        offset=offset,
        mode=element[0] == "s",
        function=lane_function(f"{operation[0]}.{element}")[0] if is_atomic else 0,
    )


def _exchange(opcode: str, operands: list[str]) -> Instruction:
    """Decodes the instructions that pass values between the lanes of a warp."""
    output, inputs = operands[:1], operands[1:]
    if found := re.fullmatch(r"shfl\.sync\.(up|down|bfly|idx)\.b32", opcode):
        return Instruction(Kind.SHUFFLE, output, inputs, mode=_SHUFFLES.index(found[1]))
    if found := re.fullmatch(r"redux\.sync\.(.*)", opcode):
        return Instruction(Kind.REDUX, output, inputs, function=lane_function(found[1])[0])
    if found := re.fullmatch(r"vote\.sync\.(ballot|any|all)\.\w+", opcode):
        return Instruction(Kind.VOTE, output, inputs, mode=_VOTES.index(found[1]))
    raise Unsupported(f"unknown instruction {opcode}")


def _matrix_or_copy(opcode: str, operands: list[str]) -> Instruction:
    """Decodes the tensor cores' instructions, and the asynchronous copies that feed them."""
    groups = [_names(operand) for operand in operands]
    flat = [name for group in groups for name in group]
    if found := re.fullmatch(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124].*\.b16", opcode):
        loads, transposed = found[1] == "ld", ".trans" in opcode
        (base, offset), values = _address(operands[loads]), groups[not loads]
        if loads:
            return Instruction(Kind.LOAD_MATRIX, values, [base], offset=offset, mode=transposed)
        return Instruction(Kind.STORE_MATRIX, [], [base, *values], offset=offset, mode=transposed)
    if re.fullmatch(r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32", opcode):
        return Instruction(Kind.MMA, flat[:4], flat[4:], mode="bf16" in opcode)
    if re.fullmatch(r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.(b?f16)\.\1", opcode):
        sums, left, right, keeps_sums = groups[:4]
        if operands[4:6] != ["1", "1"]:
            raise Unsupported("a negated wgmma operand")
        left_transposed = len(left) == 1 and flat[-2] == "1"
        mode = ("bf16" in opcode) + 2 * left_transposed + 4 * int(flat[-1])
        inputs = [*left, *right, *keeps_sums, *sums]
        return Instruction(Kind.WGMMA, sums, inputs, size=len(left), mode=mode)
    if re.fullmatch(r"cp\.async\.c[ag]\.shared\.global(\.L2::\d+B)?", opcode):
        (target, offset), (source, source_offset) = map(_address, operands[:2])
        inputs, size = [target, source, flat[-1]], int(flat[2], 0)
        return Instruction(Kind.COPY, [], inputs, size=size, offset=offset, mode=source_offset)
    if found := re.fullmatch(r"(cp\.async|wgmma)\.(commit|wait)_group[.\w]*", opcode):
        kind = Kind.COMMIT if found[2] == "commit" else Kind.WAIT
        return Instruction(kind, [], [], mode=found[1] == "wgmma", size=int(*flat[:1] or [0]))
    raise Unsupported(f"unknown instruction {opcode}")


def _find_joins(instructions: list[Instruction], sources: list[Statement]) -> None:
    """Sets each branch's `mode` to the row where lanes that part there meet again.

    That is the branch's nearest post-dominator: the first block that every way out passes through.
    """
    end = len(instructions)
    jumps = {row: step for row, step in enumerate(instructions) if step.kind == Kind.BRANCH}
    targets = {row: step.offset for row, step in jumps.items()}
    targets |= {row: end for row, step in enumerate(instructions) if step.kind == Kind.EXIT}
    starts = sorted({0, *(row + 1 for row in targets), *targets.values()})
    block_at = {start: block for block, start in enumerate(starts)}
    successors = []
    for following in starts[1:]:
        target = targets.get(following - 1, following)
        otherwise = following if sources[following - 1].guard else target
        successors.append((block_at[target], block_at[otherwise]))
    # Each block's post-dominators, itself among them, as the bits of an integer.
    passed, before = [-1] * len(successors) + [1 << len(successors)], None
    while passed != before:
        before = passed.copy()
        for block, (one, other) in reversed([*enumerate(successors)]):
            passed[block] = passed[one] & passed[other] | 1 << block
    start_with = {bits: starts[block] for block, bits in enumerate(passed)}
    for row, step in jumps.items():
        block = block_at[row + 1] - 1
        step.mode = start_with.get(passed[block] & ~(1 << block), end)
