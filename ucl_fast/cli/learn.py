"""The commands `learn` and `predict`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ucl_fast.cli.learner_folder import NewDetector, OwnDetector, open_workspace
from ucl_fast.cli.new_learner import announcing_new_learner, with_settings
from ucl_fast.cli.options import (
    Accept,
    ClassLevel,
    Column,
    Device,
    Folder,
    Images,
    LabelColumn,
    Labels,
    Skip,
    open_images,
    output_file,
)
from ucl_fast.cli.output import show_classes, show_false_alarms
from ucl_fast.experiment import terminal


@with_settings
def learn(
    folder: Folder,
    images: Images,
    n_classes: Annotated[
        int | None, Option(help="Find this many new classes, and use no labels.")
    ] = None,
    labels: Labels = None,
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
    label_column: LabelColumn = None,
    class_level: ClassLevel = None,
    detector: NewDetector = None,
    *,
    settings: dict[str, Any],
) -> None:
    """Learn from labelled images, one folder a class. The first call makes the learner."""
    from ucl_fast.data.arrays import FileLabels, map_npy

    source = open_images(images, skip_unreadable, input_column, label_column, class_level, "train")
    own_labels = labels and FileLabels(map_npy(labels.expanduser()))
    with announcing_new_learner(folder, device, detector) as workspace:
        with terminal.progress_bar("Learning") as progress:
            learner, learned = workspace.learn(
                source, own_labels, n_classes=n_classes, progress=progress, **settings
            )
        if learned.copies:
            print(f"{learned.copies} of {len(source)} are copies or near-copies, which count once.")
        show_classes(learner, f"Learned {len(learned.classes)} new classes")
        show_false_alarms(learner, only_if_rough=True)


def predict(
    folder: Folder,
    images: Images,
    out: Annotated[Path, Option(help="The CSV to write.")] = Path("predictions.csv"),
    accept: Accept = 0.95,
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
    detector: OwnDetector = None,
) -> None:
    """Write a CSV of each image's nearest class, novelty score, decision and runner-up."""
    out = output_file(out, ".csv")
    source = open_images(images, skip_unreadable, input_column)
    with terminal.progress_bar("Reading") as progress:
        decided = open_workspace(folder, device, detector).predict(
            source, out, accept=accept, progress=progress
        )
    if decided.is_novel is not None:
        novel = int(decided.is_novel.sum())
        print(f"Of {len(source)}: {len(source) - novel} known and {novel} novel.")
    print(f"Predictions: {out}")
