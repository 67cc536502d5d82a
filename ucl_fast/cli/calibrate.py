"""The command `calibrate`, which sets the novelty threshold on fresh images."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ucl_fast.cli.learner_folder import OwnDetector, open_workspace
from ucl_fast.cli.options import ClassLevel, Column, Device, Folder, LabelColumn, Skip, open_images
from ucl_fast.cli.output import show_false_alarms
from ucl_fast.experiment import terminal


def calibrate(
    folder: Folder,
    images: Annotated[
        Path | None, Argument(help="Recent images of known classes, which were not learned.")
    ] = None,
    reset: Annotated[
        bool, Option("--reset", help="Set the threshold on the learned images again.")
    ] = False,
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
    label_column: LabelColumn = None,
    class_level: ClassLevel = None,
    detector: OwnDetector = None,
) -> None:
    """Set the novelty threshold on fresh known images, for when the camera or light has changed."""
    if reset == (images is not None):
        raise ValueError("expected either images or --reset")
    source = images and open_images(
        images, skip_unreadable, input_column, label_column, class_level, "test"
    )
    workspace = open_workspace(folder, device, detector)
    with (
        workspace.editing(needs_backbone=not reset) as learner,
        terminal.progress_bar("Reading") as progress,
    ):
        learner.calibrate(source, progress=progress)
    show_false_alarms(learner)
