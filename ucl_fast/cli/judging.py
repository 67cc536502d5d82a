"""The commands that judge a learner, and try it on another backbone."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ucl_fast as uf
from ucl_fast.cli import experiments
from ucl_fast.cli.options import (
    ClassLevel,
    Column,
    Device,
    Folder,
    LabelColumn,
    Labels,
    Skip,
    given_settings,
    open_images,
    output_file,
)
from ucl_fast.cli.output import show_classes
from ucl_fast.experiment import terminal


def evaluate(
    folder: Annotated[Path, Argument(help="A learner's folder; or a run's, with no IMAGES.")],
    images: Annotated[
        Path | None, Argument(help="Labelled images: a folder for each class, a table or an .npz.")
    ] = None,
    detector: Annotated[
        list[str] | None,
        Option(
            help="For a run: a detector's name, or FILE.py:NAME for your own, for which the file "
            "is run. Repeat it for more.",
            show_default="all that apply",
        ),
    ] = None,
    out: Annotated[
        Path | None, Option(help="The page to write.", show_default="evaluation.html in FOLDER")
    ] = None,
    accept: Annotated[
        float | None,
        Option(help="The share of known images that count as known.", show_default="0.95"),
    ] = None,
    labels: Labels = None,
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
    label_column: LabelColumn = None,
    class_level: ClassLevel = None,
    data: Annotated[
        str | None,
        Option(help="For a run: its data, as for run. Detectors then get each step's model."),
    ] = None,
) -> None:
    """Judge a learner on labelled images, by class. Or score new detectors on a finished run."""
    if images is None:
        others = out, accept, labels, input_column, label_column, class_level
        is_learner = (folder / "learner.json").exists() and not (folder / "results.json").exists()
        if is_learner or skip_unreadable or any(option is not None for option in others):
            raise ValueError(
                "no images were given; expected evaluate MODEL IMAGES, or evaluate RUN with no "
                "option but --detector, --data and --device"
            )
        experiments.score_detectors(folder, detector, data, device)
        return
    if detector:
        raise ValueError("--detector is for a run's folder alone; a learner has its own")
    if data:
        raise ValueError("--data is for a run's folder alone; a learner is judged on IMAGES")
    from ucl_fast.data.arrays import FileLabels, map_npy
    from ucl_fast.workspace.reports import evaluation_page

    workspace = uf.Workspace(folder, device=device)
    page = output_file(out, ".html") if out else workspace.folder / "evaluation.html"
    source = open_images(images, skip_unreadable, input_column, label_column, class_level, "test")
    with terminal.bar("Reading") as progress:
        learner, evaluation = workspace.evaluate(
            source, page, labels and FileLabels(map_npy(labels.expanduser())), progress=progress,
            **given_settings(accept=accept),
        )  # fmt: skip
    print(*evaluation_page.summary(evaluation), sep="\n")
    for title, rows in evaluation_page.tables(evaluation, learner.names).items():
        terminal.show_table(title, rows)
    print(f"Page: {page}")


def rebuild(
    folder: Folder,
    new: Annotated[Path, Argument(help="The folder for the new learner.")],
    backbone: Annotated[
        str | None, Option(help="dinov2-small, timm:NAME, torchvision:NAME or resnet32.")
    ] = None,
    method: Annotated[str | None, Option(help="prototypes, distill, lucir or refine.")] = None,
    image_size: Annotated[int | None, Option(help="The side that images are scaled to.")] = None,
    value_range: Annotated[
        tuple[float, float] | None, Option(help="Black and white in 16-bit or float grey files.")
    ] = None,
    memory: Annotated[int | None, Option(help="How many exemplars it keeps.")] = None,
    holdout: Annotated[
        float | None, Option(help="The share of each class that sets the threshold.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Epochs a task, if it trains.")] = None,
    seed: Annotated[int | None, Option(help="Fixes what is random.")] = None,
    pool: Annotated[int | None, Option(help="How many unlearned images it keeps.")] = None,
    undo_depth: Annotated[int | None, Option(help="How many changes can be undone.")] = None,
    device: Device = None,
) -> None:
    """Learn the same classes, names and corrections anew from their files, with other settings."""
    given = given_settings(
        backbone=backbone, method=method, image_size=image_size, memory=memory, holdout=holdout,
        epochs=epochs, seed=seed, pool=pool, undo_depth=undo_depth, value_range=value_range,
    )  # fmt: skip
    with terminal.bar("Rebuilding") as progress:
        learner = uf.Workspace(folder, device=device).rebuild(new, progress=progress, **given)
    show_classes(learner, f"Rebuilt in {new}")


COMMANDS = (evaluate, rebuild)
