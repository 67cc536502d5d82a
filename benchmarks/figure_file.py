"""Reads and writes the files in benchmarks/figures/, each of which holds one machine's figures."""

import argparse
import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path

FOLDER = Path(__file__).with_name("figures")
OURS = "ours"


@dataclass(frozen=True, kw_only=True)
class Machine:
    """Describes the hardware, and the settings of it, that a file's figures share."""

    processor: str
    instruction_set: str | None = None
    threads: int | None = None
    gpu: str | None = None

    def __str__(self) -> str:
        threads = self.threads and f"{self.threads} thread{'s' * (self.threads > 1)}"
        return ", ".join(filter(None, [self.gpu, self.processor, self.instruction_set, threads]))


@dataclass(frozen=True, kw_only=True)
class Case:
    """Holds the figures of one row of a table."""

    group: str
    """The title of the table, as pages.toml lists it."""
    name: str
    on_gpu: bool = False
    seconds: dict[str, float | None] = field(default_factory=dict)
    """Times by column heading. If one is `OURS`, the others are peers, and None is a peer that
    was not installed."""
    ratios: dict[str, float] = field(default_factory=dict)
    """A peer's time over ours, where it is known more exactly than `seconds` would give it."""
    values: dict[str, float | str] = field(default_factory=dict)
    """Any other figures by column heading, rounded as they are to be shown."""
    versions: dict[str, str] = field(default_factory=dict)
    """The versions of the libraries that were loaded."""

    @property
    def key(self) -> tuple[str, str, bool]:
        """Identifies the case, so that a later run of it replaces this one."""
        return self.group, self.name, self.on_gpu

    def peer_ratios(self) -> dict[str, float]:
        """Returns each timed peer's time over ours, or nothing if this is no comparison."""
        if not (ours := self.seconds.get(OURS)):
            return {}
        timed = {peer: time for peer, time in self.seconds.items() if time and peer != OURS}
        return {peer: time / ours for peer, time in timed.items()} | self.ratios

    def speed_up(self) -> float | None:
        """Returns the fastest peer's time over ours, or None if no peer was timed."""
        return min(self.peer_ratios().values(), default=None)


@dataclass
class Figures:
    """Holds the contents of one file."""

    name: str
    """What the tables call the machine. It starts as the file's name, and may be edited."""
    machine: Machine
    cases: list[Case]


def read(path: Path) -> Figures:
    stored = json.loads(path.read_text(encoding="utf-8"))
    cases = [
        Case(**case | {"versions": stored["versions"][case["versions"]]})
        for case in stored["cases"]
    ]
    return Figures(stored["name"], Machine(**stored["machine"]), cases)


def read_all(folder: Path = FOLDER) -> list[Figures]:
    return [read(path) for path in sorted(folder.glob("*.json"))]


def write(path: Path, figures: Figures) -> None:
    """Writes one line for each case, so that a diff shows which cases were measured again.

    Each distinct set of versions is stored once, and a case holds the index of its set.
    """
    versions: list[dict[str, str]] = []
    cases = []
    for case in figures.cases:
        if case.versions not in versions:
            versions.append(case.versions)
        fields = {name: value for name, value in dataclasses.asdict(case).items() if value}
        cases.append(fields | {"versions": versions.index(case.versions)})

    def one_a_line(entries: list[dict]) -> str:
        return "[\n" + ",\n".join(f"    {json.dumps(entry)}" for entry in entries) + "\n  ]"

    parts = {
        "name": json.dumps(figures.name),
        "machine": json.dumps(dataclasses.asdict(figures.machine)),
        "versions": one_a_line(versions),
        "cases": one_a_line(cases),
    }
    body = ",\n".join(f'  "{name}": {text}' for name, text in parts.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    # gpu_check.py kills a benchmark that runs late, which must not leave half a file.
    draft = path.with_suffix(".tmp")
    draft.write_text("{\n" + body + "\n}\n", encoding="utf-8")
    draft.replace(path)


def open_for(path: Path, machine: Machine) -> Figures:
    """Returns the file's figures, or empty ones if the file does not exist yet.

    Raises:
        ValueError: If the file holds the figures of another machine.
    """
    if not path.exists():
        return Figures(path.stem, machine, [])
    figures = read(path)
    if figures.machine != machine:
        raise ValueError(
            f"{path} holds the figures of [{figures.machine}], and this run is on [{machine}]; "
            "name another file"
        )
    return figures


def store(path: Path, machine: Machine, cases: list[Case]) -> None:
    """Adds cases to a machine's file. Each replaces its earlier figures, and the others stay."""
    figures = open_for(path, machine)
    figures.cases = list({case.key: case for case in [*figures.cases, *cases]}.values())
    write(path, figures)


def add_option(parser: argparse.ArgumentParser) -> None:
    """Gives a script the --figures option that the pytest benchmarks have."""
    parser.add_argument("--figures", type=Path, help="store the figures in this machine's file")
