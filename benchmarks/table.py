"""Formats benchmark cases as Markdown tables, with one figure in each cell."""

from collections.abc import Iterable

from figure_file import OURS, Case

TIMES = "\N{MULTIPLICATION SIGN}"


def duration(seconds: float) -> str:
    """Formats a time with up to three significant digits, in s, ms or µs."""
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def multiple(ratio: float) -> str:
    return f"{ratio:.1f}{TIMES}"


def markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    """Joins cells into a table whose first column is aligned left, and the others right."""
    rule = ["---"] + ["---:"] * (len(header) - 1)
    lines = ["| " + " | ".join(cells) + " |\n" for cells in [header, rule, *rows]]
    return "".join(lines).replace(" x ", f" {TIMES} ")


def _keys(mappings: Iterable[dict]) -> list[str]:
    """Returns the keys of all the mappings, in the order of their first appearance."""
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _time_column(cases: list[Case], name: str) -> list[str]:
    return [duration(time) if (time := case.seconds.get(name)) else "" for case in cases]


def _ratio_cell(case: Case, peer: str) -> str:
    if (ratio := case.peer_ratios().get(peer)) is None:
        return "not installed" if peer in case.seconds else ""
    return f"**{multiple(ratio)}**" if ratio == case.speed_up() else multiple(ratio)


def _comparison_columns(cases: list[Case]) -> dict[str, list[str]]:
    """Returns our time, the fastest peer's time, and each peer's time over ours."""
    peers = [peer for peer in _keys(case.seconds | case.ratios for case in cases) if peer != OURS]
    columns = {"Ours": _time_column(cases, OURS)}
    if peers:
        fastest = [min(filter(None, map(case.seconds.get, peers)), default=None) for case in cases]
        heading = "Fastest peer" if len(peers) > 1 else peers[0]
        columns[heading] = [duration(time) if time else "" for time in fastest]
    for peer in peers:
        heading = f"{peer} / ours" if len(peers) > 1 else "Ratio"
        columns[heading] = [_ratio_cell(case, peer) for case in cases]
    return columns


def _value_column(cases: list[Case], name: str) -> list[str]:
    """Gives a column's floats the same decimals, or exponents if one of them is tiny."""
    values = [case.values.get(name, "") for case in cases]
    floats = [value for value in values if isinstance(value, float)]
    if any(0 < abs(value) < 1e-4 for value in floats):
        style = ".0e"
    else:
        decimals = max((len(repr(value).partition(".")[2]) for value in floats), default=0)
        style = f",.{decimals}f"

    def cell(value: float | str) -> str:
        if isinstance(value, str):
            return value
        if value == 0 and style == ".0e":
            return "0"
        return format(value, style if isinstance(value, float) else ",")

    return [cell(value) for value in values]


def case_table(cases: list[Case]) -> str:
    """Formats the cases of one group as a table, with a row for each and no empty column."""
    columns = {"Case": [case.name for case in cases]}
    times = _keys(case.seconds for case in cases)
    if OURS in times:
        columns |= _comparison_columns(cases)
    else:
        columns |= {name: _time_column(cases, name) for name in times}
    columns |= {name: _value_column(cases, name) for name in _keys(case.values for case in cases)}
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    return markdown(list(columns), map(list, zip(*columns.values(), strict=True)))


def by_group(cases: list[Case]) -> dict[str, list[Case]]:
    """Sorts cases by their table's title. A group's cases on the GPU get a table of their own."""
    groups: dict[str, list[Case]] = {}
    for case in cases:
        groups.setdefault(case.group + ", on the GPU" * case.on_gpu, []).append(case)
    return groups
