"""The commands `share`, `correct` and `embed`, which exchange files with other tools."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ucl_fast.cli.learner_folder import OwnDetector, open_workspace, spell_command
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
    detector: OwnDetector = None,
) -> None:
    """Write a discovery or predictions as folders by class, or for Label Studio or FiftyOne."""
    if not predict and (accept is not None or skip_unreadable or input_column):
        raise ValueError("--accept, --skip-unreadable and --input-column go with --predict")
    source = predict and open_images(predict, skip_unreadable, input_column)
    with terminal.progress_bar("Reading") as progress:
        count = open_workspace(folder, device, detector).share(
            out,
            source,
            format=format,
            link=link,
            accept=0.95 if accept is None else accept,
            progress=progress,
        )
    print(f"Wrote {count} images to {out}")
    option = "--folders" if format == "folders" else "--from"
    command = spell_command("correct" if predict else "accept", folder, detector)
    print(_next_steps(format, out.expanduser(), command if predict else f"{command} {option}"))


def _next_steps(format: str, out: Path, read_back: str) -> str:
    """Returns how to open a shared folder, and how to give it to the command `read_back`."""
    if format == "folders":
        return f"Once they are sorted: {read_back} {shlex.quote(str(out))}"
    out = out.resolve()
    root = shlex.quote(str(out))
    if format == "label-studio":
        return (
            "1. Start Label Studio:\n"
            "   LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true "
            f"LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={root} label-studio\n"
            f"2. Make a project, with {out / 'config.xml'} as its labelling interface.\n"
            "3. Under Settings, Cloud Storage, add a source of local files, and do not sync it.\n"
            f"   Its absolute path: {out / 'images'}\n"
            f"4. Import {out / 'tasks.json'}\n"
            "5. Annotate, export as JSON or CSV, and run this with the exported file:\n"
            f"   {read_back} EXPORT"
        )
    name, export = shlex.quote(out.name), shlex.quote(str(out / "export"))
    return (
        "1. Open them in FiftyOne:\n"
        f"   fiftyone datasets create --name {name} --dataset-dir {root} "
        "--type fiftyone.types.FiftyOneImageClassificationDataset\n"
        f"   fiftyone app launch {name}\n"
        "2. Change labels, or tag images with their classes, and then:\n"
        f"   fiftyone datasets export {name} --export-dir {export} "
        "--type fiftyone.types.FiftyOneDataset\n"
        f"   {read_back} {export}"
    )


def correct(
    folder: Folder,
    folders: Annotated[
        Path,
        Argument(help="What `share --predict` wrote, once it is sorted, or a tool's export of it."),
    ],
    device: Device = None,
    detector: OwnDetector = None,
) -> None:
    """Learn the shared images that got another class, in folders, Label Studio or FiftyOne."""
    with terminal.progress_bar("Learning") as progress:
        learner, moved = open_workspace(folder, device, detector).correct(
            folders, progress=progress
        )
    if not moved:
        print("No image was moved to another class, so nothing is learned.")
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
    detector: OwnDetector = None,
) -> None:
    """Write the images' embeddings, with their files and any labels."""
    out = output_file(out, ".npz")
    if out.resolve() == Path(str(images).partition(":")[0]).expanduser().resolve():
        raise ValueError(f"--out is {out}, which is the input; choose another file")
    source = open_images(images, skip_unreadable, input_column, label_column, class_level, "train")
    with terminal.progress_bar("Reading") as progress:
        features = open_workspace(folder, device, detector).embed(source, out, progress=progress)
    print(f"Wrote {len(features)} embeddings of {features.shape[1]} values to {out}")
