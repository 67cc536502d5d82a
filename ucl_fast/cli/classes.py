"""The commands `classes`, `move` and `remove`, which correct what a learner holds."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ucl_fast.cli.learner_folder import OwnDetector, open_workspace
from ucl_fast.cli.options import Column, Device, Folder, Names, open_images, split_pairs
from ucl_fast.cli.output import show_classes

if TYPE_CHECKING:
    from ucl_fast.data.base import Source
    from ucl_fast.learner.learner import Learner

HeldImages = Annotated[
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
    detector: OwnDetector = None,
) -> None:
    """List the classes; or drop, merge, split and name them, in that order, by id or by name."""
    if not (name or merge or drop or split):
        show_classes(open_workspace(folder, "cpu", detector).load(needs_backbone=False))
        return
    asked = {"drop": drop, "merge": merge, "split": split, "name": name}
    what = "; ".join(f"{verb} {', '.join(given)}" for verb, given in asked.items() if given)
    editing = open_workspace(folder, device, detector).editing(needs_backbone=bool(split))
    with editing as learner, learner.one_change(what):
        if drop:
            learner.drop(*(_read_class(learner, label) for label in drop))
        for label, kept in split_pairs(merge):
            learner.merge(_read_class(learner, kept), _read_class(learner, label))
        for text in split or ():
            label, _, parts = text.rpartition("=")
            is_counted = label and parts.isdecimal() and text not in learner.names.values()
            learner.split(
                _read_class(learner, label if is_counted else text), int(parts) if is_counted else 2
            )
        for label, text in split_pairs(name):
            learner.rename(_read_class(learner, label), text)
    show_classes(learner)


def move(
    folder: Folder,
    images: HeldImages,
    to: Annotated[str, Option(metavar="CLASS", help="A class's id or name, or a new name.")],
    device: Device = None,
    input_column: Column = None,
    detector: OwnDetector = None,
) -> None:
    """Move images to another class."""
    source = _open_all(images, input_column)
    with open_workspace(folder, device, detector).editing() as learner:
        label = _read_class(learner, to)
        if label == to and to.isdecimal() and to not in learner.names.values():
            raise ValueError(f"there is no class {to}; say name:{to} for a new class of that name")
        learner.move(source, label)
    show_classes(learner, f"Images moved: {len(source)}")


def remove(
    folder: Folder,
    images: HeldImages,
    junk: Annotated[bool, Option("--junk", help="Also keep them from being proposed.")] = False,
    device: Device = None,
    input_column: Column = None,
    detector: OwnDetector = None,
) -> None:
    """Take images out of the learner. Their files stay."""
    source = _open_all(images, input_column)
    with open_workspace(folder, device, detector).editing() as learner:
        learner.remove(source, junk=junk)
    show_classes(learner, f"Images removed: {len(source)}")


def _open_all(images: list[Path], input_columns: list[str] | None) -> "Source":
    """Opens one folder, table or array, or several image files."""
    from ucl_fast.data.open import open_source

    if len(images) == 1:
        return open_images(images[0], False, input_columns)
    if input_columns:
        raise ValueError("a column was named, and several files were given; expected one table")
    return open_source(images)


def _read_class(learner: "Learner", text: str) -> int | str:
    """Returns the id of the class that a command's argument means, or else a new name."""
    from ucl_fast.learner.labels.spelling import Spelling

    if not learner.classes:
        raise ValueError(
            "the learner knows no class yet; accept a discovery's proposals, or learn labelled "
            "images"
        )
    return Spelling(learner.classes, learner.names).read_argument(text)
