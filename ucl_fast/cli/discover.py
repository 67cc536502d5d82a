"""The commands `discover`, `regroup`, `accept`, `reject` and `observe`."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ucl_fast.cli.learner_folder import NewDetector, OwnDetector, open_workspace, spell_command
from ucl_fast.cli.new_learner import announcing_new_learner, with_settings
from ucl_fast.cli.options import (
    Accept,
    Column,
    Device,
    Folder,
    Images,
    Names,
    Skip,
    open_images,
    split_pairs,
)
from ucl_fast.cli.output import show_classes, show_corrections, show_discovery
from ucl_fast.experiment import terminal

if TYPE_CHECKING:
    from ucl_fast.learner.learner import Learner
    from ucl_fast.learner.novelty.discovery import Discovery
    from ucl_fast.workspace.workspace import Workspace

MinSize = Annotated[int, Option(help="The fewest images that make a class.")]
Discard = Annotated[
    bool,
    Option("--discard-edits", help="Go on though the last discovery has edits that wait."),
]
Fineness = Annotated[
    float,
    Option(help="From -2, for fewer and wider classes, to 2, for more and tighter ones."),
]


@with_settings
def discover(
    folder: Folder,
    images: Images,
    min_size: MinSize = 15,
    accept: Accept = 0.95,
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
    discard_edits: Discard = False,
    fineness: Fineness = 0.0,
    detector: NewDetector = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Propose new classes in a batch and the pool, and write a page and a table to check them.

    In a folder that holds no learner, it makes one that knows no class yet.
    """
    source = open_images(images, skip_unreadable, input_column)
    with announcing_new_learner(folder, device, detector) as workspace:
        learner, found = _search(
            workspace.discover,
            images,
            source,
            accept=accept,
            min_size=min_size,
            fineness=fineness,
            discard_edits=discard_edits,
            settings=settings,
        )
        _show_for_review(workspace, learner, found, detector)


def regroup(
    folder: Folder,
    fineness: Fineness,
    device: Device = None,
    discard_edits: Discard = False,
    detector: OwnDetector = None,
) -> None:
    """Group the last discovery's batch coarser or finer, with no new search."""
    workspace = open_workspace(folder, device, detector)
    _show_for_review(workspace, *workspace.regroup(fineness, discard_edits=discard_edits), detector)


def _show_for_review(
    workspace: "Workspace", learner: "Learner", found: "Discovery", detector: str | None
) -> None:
    show_discovery(workspace, learner, found)
    command = spell_command("accept", workspace.folder, detector)
    if found.new_classes:
        print(f"To learn them: {command}")
    else:
        print("No class is proposed. The batch is searched again with the next one.")


def accept(
    folder: Folder,
    classes: Annotated[
        list[int] | None, Argument(help="The proposed ids to learn.", show_default="all")
    ] = None,
    name: Names = None,
    device: Device = None,
    none: Annotated[
        bool, Option("--none", help="Learn no proposal: only take edits, and remember the batch.")
    ] = False,
    folders: Annotated[
        Path | None, Option(help="Take corrections from what `share` wrote, once it is sorted.")
    ] = None,
    export: Annotated[
        Path | None,
        Option("--from", help="Take corrections from an export of Label Studio or FiftyOne."),
    ] = None,
    missing: Annotated[
        str | None,
        Option(help="For proposed images that were deleted or not annotated: keep or leave-out."),
    ] = None,
    discard_edits: Annotated[
        bool, Option("--discard-edits", help="Go on though the review page has work that waits.")
    ] = False,
    detector: OwnDetector = None,
) -> None:
    """Learn the last proposals, with any edits to discovery.csv, and remember the batch's rest."""
    if none and classes:
        raise ValueError("--none was given with classes to learn; expected one or the other")
    names: dict[int | str, str] = dict(split_pairs(name))
    with terminal.progress_bar("Learning") as progress:
        learner, learned, corrections = open_workspace(folder, device, detector).accept(
            classes=[] if none else classes or None,
            names=names,
            folders=folders,
            export=export,
            missing=missing,
            discard_edits=discard_edits,
            progress=progress,
        )
    show_corrections(learner, corrections.values())
    print(f"New classes: {len(learned.classes)}. The batch is remembered.")
    show_classes(learner)


def reject(
    folder: Folder,
    classes: Annotated[list[int], Argument(help="The proposed ids to turn down.")],
    junk: Annotated[bool, Option("--junk", help="Mark their images as junk.")] = False,
    device: Device = None,
    detector: OwnDetector = None,
) -> None:
    """Turn down proposals of the last discovery, so that they are not proposed again."""
    open_workspace(folder, device, detector).reject(classes, junk=junk)
    print(f"Rejected{' as junk' * junk}: {', '.join(map(str, classes))}.")


@with_settings
def observe(
    folder: Folder,
    images: Images,
    min_size: MinSize = 15,
    accept: Accept = 0.95,
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
    discard_edits: Discard = False,
    fineness: Fineness = 0.0,
    detector: NewDetector = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Discover, and accept all that is proposed, with no review.

    In a folder that holds no learner, it makes one.
    """
    source = open_images(images, skip_unreadable, input_column)
    with announcing_new_learner(folder, device, detector) as workspace:
        learner, found = _search(
            workspace.observe,
            images,
            source,
            accept=accept,
            min_size=min_size,
            fineness=fineness,
            discard_edits=discard_edits,
            settings=settings,
        )
        show_discovery(workspace, learner, found)
        print(f"New classes: {len(found.new_classes)}. The batch is remembered.")


def _search(
    step: Callable[..., tuple["Learner", "Discovery"]], images: Path, source: Any, **options: Any
) -> tuple["Learner", "Discovery"]:
    """Calls a workspace's `discover` or `observe` under a progress bar."""
    with terminal.progress_bar("Discovering, in %") as show:
        return step(
            source,
            title=f"New classes in {images.resolve().name}",
            progress=lambda done, total: show(100 * done // total, 100),
            **options,
        )
