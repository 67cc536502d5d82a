"""The commands that exchange files with other tools."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ucl_fast as uf
from ucl_fast.cli.options import (
    ClassLevel,
    Column,
    Device,
    Folder,
    Images,
    LabelColumn,
    Skip,
    open_images,
    output_file,
)
from ucl_fast.cli.output import show_classes, show_corrections
from ucl_fast.experiment import terminal


def share(
    folder: Folder,
    out: Annotated[Path, Argument(help="A new or empty folder.")],
    predict: Annotated[
        Path | None, Option(metavar="IMAGES", help="Predictions for these, not the last discovery.")
    ] = None,
    format: Annotated[str, Option(help="folders, label-studio or fiftyone.")] = "folders",
    link: Annotated[bool, Option("--link", help="Make symbolic links, not copies.")] = False,
    accept: Annotated[
        float | None,
        Option(
            help="With --predict: the share of known images that count as known.",
            show_default="0.95",
        ),
    ] = None,
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
) -> None:
    """Write a discovery or predictions as folders by class, or for Label Studio or FiftyOne."""
    if not predict and (accept is not None or skip_unreadable or input_column):
        raise ValueError("--accept, --skip-unreadable and --input-column go with --predict")
    source = predict and open_images(predict, skip_unreadable, input_column)
    with terminal.bar("Reading") as progress:
        count = uf.Workspace(folder, device=device).share(
            out, source, format=format, link=link, accept=0.95 if accept is None else accept,
            progress=progress,
        )  # fmt: skip
    print(f"Wrote {count} images to {out}")
    if format == "folders":
        step = ["correct", str(folder)] if predict else ["accept", str(folder), "--folders"]
        print(f"Once they are sorted: {shlex.join(['ucl-fast', *step, str(out)])}")


def correct(
    folder: Folder,
    folders: Annotated[Path, Argument(help="What `share --predict` wrote, once it is sorted.")],
    device: Device = None,
) -> None:
    """Learn the images that were moved between shared folders."""
    with terminal.bar("Learning") as progress:
        learner, moved = uf.Workspace(folder, device=device).correct(folders, progress=progress)
    if not moved:
        print("No image was moved, so nothing is learned.")
        return
    show_corrections(learner, moved.values())
    show_classes(learner)


def embed(
    folder: Folder,
    images: Images,
    out: Annotated[Path, Option(help="The .npz to write.")] = Path("embeddings.npz"),
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
    label_column: LabelColumn = None,
    class_level: ClassLevel = None,
) -> None:
    """Write the images' embeddings, with their files and any labels."""
    out = output_file(out, ".npz")
    if out.resolve() == Path(str(images).partition(":")[0]).expanduser().resolve():
        raise ValueError(f"--out is {out}, which is the input; choose another file")
    source = open_images(images, skip_unreadable, input_column, label_column, class_level, "train")
    with terminal.bar("Reading") as progress:
        features = uf.Workspace(folder, device=device).embed(source, out, progress=progress)
    print(f"Wrote {len(features)} embeddings of {features.shape[1]} values to {out}")


COMMANDS = (share, correct, embed)
