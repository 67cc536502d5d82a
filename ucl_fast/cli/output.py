"""What several commands print about a learner."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ucl_fast.experiment import terminal

if TYPE_CHECKING:
    from ucl_fast.learner.learner import Learner
    from ucl_fast.learner.novelty.discovery import Discovery
    from ucl_fast.workspace.workspace import Workspace

_MANY_IMAGES = 1000  # With this many, the false alarms lie between 4% and 6%.


def show_classes(learner: "Learner", title: str = "") -> None:
    from ucl_fast.workspace.reports.summaries import tabulate_classes

    if learner.classes:
        terminal.show_table(title, tabulate_classes(learner))
    else:
        print(f"{title}. " * bool(title) + "The learner knows no class yet.")


def show_false_alarms(learner: "Learner", *, only_if_rough: bool = False) -> None:
    """Prints how many known images the threshold can be expected to flag.

    Args:
        only_if_rough: Prints nothing if the threshold rests on many images.
    """
    from ucl_fast.learner.access import snapshot_of
    from ucl_fast.learner.novelty.scoring import count_known_rows
    from ucl_fast.learner.novelty.threshold import expected_false_alarms

    n_images = count_known_rows(snapshot_of(learner).state)
    if n_images and not (only_if_rough and n_images >= _MANY_IMAGES):
        low, high = expected_false_alarms(n_images, 0.95)
        print(
            f"The novelty threshold rests on {n_images:,} images. "
            f"Expect it to flag {low:.0%} to {high:.0%} of known images."
        )


def show_discovery(workspace: "Workspace", learner: "Learner", found: "Discovery") -> None:
    """Prints the proposals, their drift marks, the watch list and where the files are."""
    from ucl_fast.workspace.reports import summaries

    print(summaries.summarise_discovery(found))
    if found.new_classes:
        terminal.show_table("", summaries.tabulate_proposals(found, learner.names))
    for label, mark in workspace.drift_marks().items():
        print(f"Class {label}: {mark}")
    if found.watch:
        terminal.show_table("Watch list", summaries.tabulate_watch_list(found, learner.names))
    folder = workspace.folder
    print(f"Page: {folder / 'discovery.html'}\nEach image: {folder / 'discovery.csv'}")


def show_corrections(learner: "Learner", labels: Iterable[int | str]) -> None:
    """Prints how many images went to each class, so that a mistyped name shows at once."""
    from ucl_fast.learner.labels.spelling import class_name
    from ucl_fast.learner.state.ledger import JUNK

    names = learner.names | {-1: "(not learned)", JUNK: "(junk)"}
    rows = [
        [f"{to} (new)" if isinstance(to, str) else class_name(names, to), str(count)]
        for to, count in Counter(labels).most_common()
    ]
    if rows:
        terminal.show_table("", [["Corrected to", "Images"], *rows])
