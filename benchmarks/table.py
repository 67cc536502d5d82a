"""The closing table of ratios, as Markdown, and its plot."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Row:
    group: str
    case: str
    ours: float
    peers: dict[str, float]
    missing: list[str] = field(default_factory=list)
    limit: float | None = None

    @property
    def fastest(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    def ratio(self, peer: str) -> float:
        return self.peers[peer] / self.ours


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def _cells(row: Row) -> list[str]:
    best = row.fastest
    others = [f"{peer} {row.ratio(peer):.1f}x" for peer in row.peers if peer != best]
    return [
        row.case,
        duration(row.ours),
        f"{best}, {duration(row.peers[best])}" if best else "",
        f"**{row.ratio(best):.1f}x**" if best else "",
        "; ".join([*others, *(f"{peer} MISSING" for peer in row.missing)]),
        f"{row.limit / row.ours:.0%}" if row.limit else "",
    ]


def markdown(rows: list[Row]) -> str:
    lines = []
    for group in dict.fromkeys(row.group for row in rows):
        table = [[group, "Ours", "Fastest peer", "Ratio", "Other peers", "Of the limit"]]
        table += [_cells(row) for row in rows if row.group == group]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        table.insert(1, ["-" * width for width in widths])
        lines += ["| " + " | ".join(map(str.ljust, cells, widths)) + " |" for cells in table]
        lines.append("")
    return "\n".join(lines)


def plot(rows: list[Row], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    ranked = [(row, row.fastest) for row in rows if row.fastest]
    figure = Figure(figsize=(10, 1.6 + 0.23 * len(ranked)), layout="constrained")
    axes = figure.subplots()
    for group in dict.fromkeys(row.group for row, _ in ranked):
        places = [place for place, (row, _) in enumerate(ranked) if row.group == group]
        ratios = [(ranked[place][0].ratio(ranked[place][1]), ranked[place][1]) for place in places]
        bars = axes.barh(places, [ratio - 1 for ratio, _ in ratios], left=1, label=group)
        axes.bar_label(bars, [f" {ratio:.1f}x {peer}" for ratio, peer in ratios], fontsize=8)
    axes.set_yticks(range(len(ranked)), [row.case for row, _ in ranked], fontsize=8)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1x", "2x", "5x", "10x", "20x", "50x"])
    most = max(row.ratio(peer) for row, peer in ranked)
    least = min(row.ratio(peer) for row, peer in ranked)
    axes.set(xlim=(min(0.9, least / 2), 3 * most), ylim=(len(ranked), -1))
    axes.set_xlabel("The fastest peer's time over ours")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontsize=10)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(path, dpi=100)
