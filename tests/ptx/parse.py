"""Splits the text of one PTX kernel into its parameters, registers, labels and statements."""

import re
from dataclasses import dataclass, field
from pathlib import Path


class Unsupported(Exception):
    """PTX that the executor does not know."""


@dataclass(frozen=True)
class Statement:
    """One instruction, such as `@!%p1 add.f32 %r1, %r2, %r3`."""

    guard: str
    """The predicate that chooses its lanes, or "" for all."""
    negated: bool
    opcode: str
    operands: list[str]
    """A vector stays one operand, in its braces."""
    place: str
    """The line of Triton source that it came from, and its own text."""


@dataclass
class Entry:
    """A kernel, as its `.entry` block gives it."""

    name: str
    parameters: list[str]
    registers: set[str] = field(default_factory=set)
    """The declared names. A numbered family such as `%r<40>` appears as `%r`."""
    labels: dict[str, int] = field(default_factory=dict)
    """The number of the statement that follows each label."""
    statements: list[Statement] = field(default_factory=list)

    def add(self, text: str, line: str) -> None:
        if text.startswith(".reg"):
            self.registers.update(re.findall(r"[\s,]([%\w$]+)", text))
        elif text and not text.startswith(".pragma"):
            place = f"{line} `{' '.join(text.split())[:90]}`"
            found = re.fullmatch(r"(?:@(!?)(\S+)\s+)?([\w.:]+)(.*)", text)
            if not found:
                raise Unsupported(f"{self.name}: unknown syntax, in {place}")
            negation, guard, opcode, rest = found.groups()
            operands = re.findall(r"\{.*?\}|[^,]+", "".join(rest.split()))
            self.statements.append(Statement(guard or "", bool(negation), opcode, operands, place))


def parse(ptx: str) -> Entry:
    """Returns the kernel, with an `exit` after its last statement."""
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx))
    code = ptx.partition(".section")[0]
    found = re.search(r"\.entry\s+(\w+)\s*\((.*?)\)[^{]*\{(.*)\}", code, re.DOTALL)
    if not found:
        raise Unsupported("the PTX has no .entry")
    name, signature, body = found.groups()
    entry = Entry(name, re.findall(r"\.param\s+\.\w+[^,]*?(\w+)\s*(?:,|$)", signature))
    source_line = unfinished = ""
    for commented in body.splitlines():
        line = commented.partition("//")[0].strip()
        if location := re.match(r"\.loc\s+(\d+)\s+(\d+)", line):
            source_line = f"{Path(files.get(location[1], '?')).name}:{location[2]}"
        elif line.endswith(":"):
            entry.labels[line[:-1]] = len(entry.statements)
        else:
            *statements, unfinished = f"{unfinished} {line}".split(";")
            for statement in statements:
                entry.add(statement.strip().lstrip("{} \t"), source_line)  # braces open scopes
    entry.add("exit", source_line)
    return entry
