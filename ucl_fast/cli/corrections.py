"""The commands that correct what a learner holds, and take changes back."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import ucl_fast as uf
from ucl_fast.cli.options import Column, Device, Folder, Names, open_images, split_pairs
from ucl_fast.cli.output import show_classes

if TYPE_CHECKING:
    from ucl_fast.data.base import Source
    from ucl_fast.learner.learner import Learner

Held = Annotated[
    list[Path],
    Argument(help="Image files; or one folder, table or array."),
]


def classes(
    folder: Folder,
    name: Names = None,
    merge: Annotated[
        list[str] | None, Option(metavar="CLASS=INTO", help="Repeat it for more.")
    ] = None,
    drop: Annotated[list[str] | None, Option(metavar="CLASS", help="Repeat it for more.")] = None,
    split: Annotated[
        list[str] | None,
        Option(metavar="CLASS[=PARTS]", help="Into 2 parts by default. Repeat it for more."),
    ] = None,
    device: Device = None,
) -> None:
    """List the classes; or drop, merge, split and name them, in that order, by id or by name."""
    if not (name or merge or drop or split):
        show_classes(uf.Workspace(folder, device="cpu").load())
        return
    asked = {"drop": drop, "merge": merge, "split": split, "name": name}
    what = "; ".join(f"{verb} {', '.join(given)}" for verb, given in asked.items() if given)
    with uf.Workspace(folder, device=device).editing() as learner, learner.one_change(what):
        if drop:
            learner.drop(*(_class(learner, label) for label in drop))
        for label, kept in split_pairs(merge):
            learner.merge(_class(learner, kept), _class(learner, label))
        for text in split or ():
            label, _, parts = text.rpartition("=")
            is_counted = label and parts.isdecimal() and text not in learner.names.values()
            learner.split(
                _class(learner, label if is_counted else text), int(parts) if is_counted else 2
            )
        for label, text in split_pairs(name):
            learner.rename(_class(learner, label), text)
    show_classes(learner)


def move(
    folder: Folder,
    images: Held,
    to: Annotated[str, Option(metavar="CLASS", help="A class's id or name, or a new name.")],
    device: Device = None,
    input_column: Column = None,
) -> None:
    """Move images to another class."""
    source = _open(images, input_column)
    with uf.Workspace(folder, device=device).editing() as learner:
        label = _class(learner, to)
        if label == to and to.isdecimal() and to not in learner.names.values():
            raise ValueError(f"there is no class {to}; say name:{to} for a new class of that name")
        learner.move(source, label)
    show_classes(learner, f"Images moved: {len(source)}")


def remove(
    folder: Folder,
    images: Held,
    junk: Annotated[bool, Option("--junk", help="Also keep them from being proposed.")] = False,
    device: Device = None,
    input_column: Column = None,
) -> None:
    """Take images out of the learner. Their files stay."""
    source = _open(images, input_column)
    with uf.Workspace(folder, device=device).editing() as learner:
        learner.remove(source, junk=junk)
    show_classes(learner, f"Images removed: {len(source)}")


def history(folder: Folder) -> None:
    """List the changes that can be undone, the latest last."""
    changes = uf.Workspace(folder, device="cpu").load().history
    for change in changes:
        print(f"{change.time}  {change.what}")
    if not changes:
        print("There is no change to undo.")


def undo(
    folder: Folder,
    device: Device = None,
    discard_edits: Annotated[
        bool, Option("--discard-edits", help="Go on though that loses an earlier review's work.")
    ] = False,
) -> None:
    """Take back the latest change."""
    change = uf.Workspace(folder, device=device).undo(discard_edits=discard_edits)
    print(f"Undid the change of {change.time}: {change.what}")


def clear_history(folder: Folder) -> None:
    """Forget the changes that can be undone, and erase all removed rows from the folder now."""
    count = uf.Workspace(folder, device="cpu").clear_history()
    print(f"Changes that can no longer be undone: {count}. Removed rows are erased.")


def _open(images: list[Path], input_columns: list[str] | None) -> "Source":
    from ucl_fast.data.open import open_source

    if len(images) == 1:
        return open_images(images[0], False, input_columns)
    if input_columns:
        raise ValueError("a column was named, and several files were given; expected one table")
    return open_source(images)


def _class(learner: "Learner", text: str) -> int | str:
    from ucl_fast.learner.labels.spelling import Spelling

    if not learner.classes:
        raise ValueError(
            "the learner knows no class yet; accept a discovery's proposals, or learn labelled "
            "images"
        )
    return Spelling(learner.classes, learner.names).read_argument(text)


COMMANDS = (classes, move, remove, history, undo, clear_history)
