"""The commands over one saved learner folder."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import ucl_fast as uf
from ucl_fast.cli.options import Device
from ucl_fast.experiment import terminal

if TYPE_CHECKING:
    from ucl_fast.data.source import Source
    from ucl_fast.learner.learner import Learner

Folder = Annotated[Path, Argument(help="The learner's folder.")]
Images = Annotated[
    Path,
    Argument(
        help="A folder of images, an image, a .csv, .parquet, .npy or .npz, or FILE.npz:NAME."
    ),
]
Column = Annotated[
    list[str] | None,
    Option(help="A table's column of paths or embeddings; repeat it for an embedding's columns."),
]
Skip = Annotated[bool, Option("--skip-unreadable", help="Name unreadable images, and go on.")]
Accept = Annotated[float, Option(help="The share of known images that count as known.")]
Names = Annotated[list[str] | None, Option(metavar="CLASS=NAME", help="Repeat it for more.")]
_NEW = "For a new learner: "


def learn(
    folder: Folder,
    images: Images,
    n_classes: Annotated[
        int | None, Option(help="Find this many new classes, and use no labels.")
    ] = None,
    labels: Annotated[Path | None, Option(help="An .npy with a label for each row.")] = None,
    backbone: Annotated[
        str | None,
        Option(
            help=_NEW + "dinov2-small, timm:NAME, torchvision:NAME, resnet32 or none.",
            show_default="dinov2-small; none for embeddings",
        ),
    ] = None,
    method: Annotated[
        str | None, Option(help=_NEW + "prototypes, distill, lucir or refine.")
    ] = None,
    image_size: Annotated[
        int | None, Option(help=_NEW + "the side that images are scaled to. Smaller is faster.")
    ] = None,
    memory: Annotated[int | None, Option(help=_NEW + "how many exemplars it keeps.")] = None,
    holdout: Annotated[
        float | None, Option(help=_NEW + "the share of each class that sets the threshold.")
    ] = None,
    epochs: Annotated[int | None, Option(help=_NEW + "epochs a task, if it trains.")] = None,
    seed: Annotated[int | None, Option(help=_NEW + "fixes what is random.")] = None,
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
    label_column: Annotated[str | None, Option(help="A table's column of labels.")] = None,
    class_level: Annotated[
        int | None, Option(help="Which folder of a path is the class; 2 for IMAGES/train/cat.")
    ] = None,
    value_range: Annotated[
        tuple[float, float] | None, Option(help=_NEW + "black and white in deep grey images.")
    ] = None,
) -> None:
    """Learn classes from labelled images, one folder a class. The first call makes the learner."""
    from ucl_fast.data.arrays import map_npy

    source = _open(images, skip_unreadable, input_column, label_column, class_level, True)
    options = {
        "backbone": backbone, "method": method, "image_size": image_size, "memory": memory,
        "holdout": holdout, "epochs": epochs, "seed": seed, "value_range": value_range,
    }  # fmt: skip
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    if backbone == "none":
        given["backbone"] = None
    own_labels = labels and map_npy(labels.expanduser())
    with terminal.bar("Learning") as progress:
        learner, learned = uf.Workspace(folder, device=device).learn(
            source, own_labels, n_classes=n_classes, progress=progress, **given
        )
    if learned.copies:
        print(f"{learned.copies} of {len(source)} are copies or near-copies, which count once.")
    _show_classes(learner, f"Learned {len(learned.classes)} classes")


def discover(
    folder: Folder,
    images: Images,
    min_size: Annotated[int, Option(help="The fewest images that make a class.")] = 15,
    accept: Accept = 0.95,
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
) -> None:
    """Propose new classes among known and new images, and write a page to look at them."""
    from ucl_fast.review import contact_sheets

    workspace, source = (
        uf.Workspace(folder, device=device),
        _open(images, skip_unreadable, input_column),
    )
    with terminal.bar("Discovering, in %") as show:
        learner, found = workspace.discover(
            source, title=f"New classes in {images.resolve().name}", accept=accept,
            min_size=min_size, progress=lambda done, total: show(100 * done // total, 100),
        )  # fmt: skip
    folder = workspace.folder
    print(contact_sheets.summary(found))
    if found.new_classes:
        terminal.show_table("", contact_sheets.proposal_table(found, learner.names))
    print(f"Page: {folder / 'discovery.html'}\nEach image: {folder / 'discovery.csv'}")
    command = shlex.join(["ucl-fast", "accept", str(folder)])
    print(f"To learn them: {command}" if found.members else "No class is proposed.")


def accept(
    folder: Folder,
    classes: Annotated[
        list[int] | None, Argument(help="The proposed ids to learn.", show_default="all")
    ] = None,
    name: Names = None,
    device: Device = None,
) -> None:
    """Learn the classes that the last `discover` proposed."""
    workspace, pairs = uf.Workspace(folder, device=device), _pairs(name)
    with workspace.editing() as learner, terminal.bar("Learning") as progress:
        found = workspace.last_discovery()
        if not learner.accept(found, classes=classes or None, progress=progress).classes:
            print("No class was proposed, so none is learned.")
        for label, text in pairs:
            learner.rename(_class(learner, label), text)
    _show_classes(learner)


def predict(
    folder: Folder,
    images: Images,
    out: Annotated[Path, Option(help="The CSV to write.")] = Path("predictions.csv"),
    accept: Accept = 0.95,
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
) -> None:
    """Write a CSV of each image's file, nearest class, novelty score and decision."""
    out = out.expanduser()
    if out.suffix.lower() != ".csv" or out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"--out is {out}; expected a .csv file in a folder that exists")
    source = _open(images, skip_unreadable, input_column)
    with terminal.bar("Reading") as progress:
        decided = uf.Workspace(folder, device=device).predict(
            source, out, accept=accept, progress=progress
        )
    if decided.is_novel is not None:
        novel = int(decided.is_novel.sum())
        print(f"Of {len(source)}: {len(source) - novel} known and {novel} novel.")
    print(f"Predictions: {out}")


def classes(
    folder: Folder,
    name: Names = None,
    merge: Annotated[
        list[str] | None, Option(metavar="CLASS=INTO", help="Repeat it for more.")
    ] = None,
    drop: Annotated[list[str] | None, Option(metavar="CLASS", help="Repeat it for more.")] = None,
) -> None:
    """List the classes, or drop, merge and name them, in that order. A CLASS is an id or a name."""
    workspace = uf.Workspace(folder, device="cpu")
    if not (name or merge or drop):
        _show_classes(workspace.load())
        return
    with workspace.editing() as learner:
        if drop:
            learner.drop(*(_class(learner, label) for label in drop))
        for label, kept in _pairs(merge):
            learner.merge(_class(learner, kept), _class(learner, label))
        for label, text in _pairs(name):
            learner.rename(_class(learner, label), text)
    _show_classes(learner)


def _open(
    images: Path,
    skip_unreadable: bool,
    input_columns: list[str] | None,
    label_column: str | None = None,
    class_level: int | None = None,
    for_learning: bool = False,
) -> "Source":
    from ucl_fast.data import tables
    from ucl_fast.data.folders import ImageFolder
    from ucl_fast.data.sources import open_source

    given: Any = images
    if images.expanduser().is_dir():
        given = ImageFolder(images, skip_unreadable=skip_unreadable, class_level=class_level)
    elif class_level is not None:
        raise ValueError(f"--class-level is for a folder, and {images} is none")
    elif skip_unreadable and images.suffix.lower() in tables.SUFFIXES:
        raise ValueError("--skip-unreadable is for a folder; take those rows out of the table")
    if input_columns or label_column:
        if images.suffix.lower() not in tables.SUFFIXES:
            raise ValueError(f"a column was named, and {images} is no CSV or Parquet table")
        given = tables.Table(images, inputs=input_columns, labels=label_column)
    return open_source(given, for_learning=for_learning)


def _show_classes(learner: "Learner", title: str = "") -> None:
    from ucl_fast.review.contact_sheets import class_table

    terminal.show_table(title, class_table(learner))


def _pairs(options: list[str] | None) -> list[tuple[str, str]]:
    pairs = [option.partition("=") for option in options or ()]
    if wrong := [left for left, sign, _ in pairs if not sign]:
        raise ValueError(f"{wrong[0]!r} has no '='; expected two parts, as in 10=tiger")
    return [(left.strip(), right.strip()) for left, _, right in pairs]


def _class(learner: "Learner", text: str) -> int | str:
    """Folders are often called 1, 2, ..., so a number may be one class's id and another's name."""
    kind, _, rest = text.partition(":")
    if kind == "name" or (kind == "id" and rest.isdecimal()):
        return int(rest) if kind == "id" else rest
    if not text.isdecimal() or int(text) not in learner.classes:
        return text
    if text in learner.names.values() and learner.names.get(int(text)) != text:
        raise ValueError(
            f"{text} is one class's id and another's name; say id:{text} or name:{text}"
        )
    return int(text)


COMMANDS = (learn, discover, accept, predict, classes)
