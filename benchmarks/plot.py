"""Plots how many times faster we are than the fastest peer, with a dot for each case."""

import json
import statistics
from pathlib import Path

from PIL import Image
from table import TIMES

_METADATA_KEY = "Speed-ups"
_TICKS = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]


def draw(speed_ups: dict[str, list[float]], path: Path) -> None:
    """Draws a line of dots for each job, and stores the plotted numbers in the PNG's metadata."""
    from matplotlib.figure import Figure  # It is slow to import, and most runs draw nothing.

    figure = Figure(figsize=(9, 1.2 + 0.36 * len(speed_ups)), layout="constrained")
    axes = figure.subplots()
    places = [place for place, ratios in enumerate(speed_ups.values()) for _ in ratios]
    every_ratio = [ratio for ratios in speed_ups.values() for ratio in ratios]
    medians = [statistics.median(ratios) for ratios in speed_ups.values()]
    axes.scatter(every_ratio, places, alpha=0.55, linewidths=0, label="One case")
    axes.scatter(medians, range(len(medians)), 220, "black", marker="|", label="Median")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xscale("log")
    axes.set_xticks(_TICKS, [f"{tick:g}{TIMES}" for tick in _TICKS])
    axes.set_xticks([], minor=True)
    axes.set_xlim(min(1, *every_ratio) / 1.3, max(1, *every_ratio) * 1.4)
    axes.set_xlabel("The fastest peer's time over ours. Left of the line, the peer is faster.")
    axes.set_yticks(range(len(speed_ups)), list(speed_ups))
    axes.set_ylim(len(speed_ups) - 0.4, -0.6)
    axes.grid(axis="y", linewidth=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    figure.savefig(path, dpi=110, metadata={_METADATA_KEY: json.dumps(speed_ups)})


def shows(speed_ups: dict[str, list[float]], path: Path) -> bool:
    """Returns whether the file plots these numbers. Its pixels vary with matplotlib's version."""
    if not path.exists():
        return False
    with Image.open(path) as image:
        return image.info.get(_METADATA_KEY) == json.dumps(speed_ups)
