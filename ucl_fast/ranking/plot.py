"""Draws a ranking. It does not use pyplot, whose state is global."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

if TYPE_CHECKING:
    from ucl_fast.ranking.ranking import Ranked, Ranking


def plot_ranking(ranking: "Ranking") -> Figure:
    """Plots a row for each detector, under the ranking's verdict."""
    rows = ranking.detectors
    figure = Figure(figsize=(9, 1.7 + 0.22 * len(rows)), layout="constrained")
    auroc, fpr95, seconds = panels = figure.subplots(1, 3, sharey=True, width_ratios=[5, 3, 3])
    _plot_aurocs(auroc, rows)
    fpr95.plot([row.fpr95 for row in rows], range(len(rows)), "o", color="0.3")
    _plot_times(seconds, rows)
    auroc.set_yticks(range(len(rows)), [row.name for row in rows], fontsize=9, parse_math=False)
    auroc.set(title="AUROC: higher is better", ylim=(len(rows) - 0.4, -0.6))
    if ranking.holds_classes_out:
        auroc.set_xlabel("On held-out classes, not on new ones")
    fpr95.set(title="FPR95: lower is better")
    for axes in panels:
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
        axes.grid(color="0.9")
    figure.suptitle(textwrap.fill(ranking.verdict, 110), fontsize=10, parse_math=False)
    figure.legend(loc="outside lower center", ncols=4, fontsize=8, frameon=False)
    return figure


def _plot_aurocs(axes: Axes, rows: Sequence["Ranked"]) -> None:
    """Plots each AUROC with its interval. A small dot is one turn of holding classes out."""
    kinds = (False, "C0", "leader or tied, with 95% interval"), (True, "0.55", "behind the leader")
    for is_behind, colour, label in kinds:
        if places := [place for place, row in enumerate(rows) if row.is_behind == is_behind]:
            aurocs = np.array([rows[place].auroc for place in places])
            reaches = abs(np.array([rows[place].interval for place in places]).T - aurocs)
            axes.errorbar(aurocs, places, xerr=reaches, fmt="o", color=colour, label=label)
    if (n_turns := len(rows[0].aurocs)) > 1:
        turns = np.concatenate([row.aurocs for row in rows])
        heights = np.arange(len(rows)).repeat(n_turns) + 0.28
        axes.plot(turns, heights, ".", color="0.3", alpha=0.4, markersize=3, label="one turn")


def _plot_times(axes: Axes, rows: Sequence["Ranked"]) -> None:
    """Plots each detector's time to score, on a logarithmic axis."""
    places, times = np.arange(len(rows)), np.array([row.seconds_per_row * 1e6 for row in rows])
    runs_model = np.array([row.runs_model for row in rows])
    axes.plot(times[~runs_model], places[~runs_model], "o", color="0.3")
    if runs_model.any():
        label = "with the model's own time"
        axes.plot(times[runs_model], places[runs_model], "s", color="C1", label=label)
    axes.set(title="ms for 1,000 rows", xscale="log")
    axes.set_xlim(
        10 ** np.floor(np.log10(times.min() / 1.2)), 10 ** np.ceil(np.log10(times.max() * 1.2))
    )
    axes.xaxis.set_major_formatter("{x:,g}")
    axes.xaxis.set_minor_formatter("")
