"""The command `rebuild`, which learns the same classes again with other settings."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ucl_fast.cli.learner_folder import noting_detector, open_workspace
from ucl_fast.cli.options import (
    METHODS,
    Device,
    Folder,
    given_settings,
)
from ucl_fast.cli.output import show_classes
from ucl_fast.experiment import terminal


def rebuild(
    folder: Folder,
    new: Annotated[Path, Argument(help="The folder for the new learner.")],
    backbone: Annotated[
        str | None, Option(help="dinov2-small, timm:NAME, torchvision:NAME or resnet32.")
    ] = None,
    method: Annotated[str | None, Option(help=f"{METHODS}.")] = None,
    image_size: Annotated[int | None, Option(help="The side that images are scaled to.")] = None,
    value_range: Annotated[
        tuple[float, float] | None, Option(help="Black and white in 16-bit or float grey files.")
    ] = None,
    memory: Annotated[int | None, Option(help="How many exemplars it keeps.")] = None,
    holdout: Annotated[
        float | None, Option(help="The share of each class kept out, if it trains.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Epochs a task, if it trains.")] = None,
    seed: Annotated[int | None, Option(help="Fixes what is random.")] = None,
    pool: Annotated[int | None, Option(help="How many unlearned images it keeps.")] = None,
    undo_depth: Annotated[int | None, Option(help="How many changes can be undone.")] = None,
    device: Device = None,
    detector: Annotated[
        str | None,
        Option(help="The new learner's detector: a name, or FILE.py:NAME for your own."),
    ] = None,
) -> None:
    """Learn the same classes, names and corrections anew from their files, with other settings."""
    given = given_settings(
        backbone=backbone,
        method=method,
        image_size=image_size,
        memory=memory,
        holdout=holdout,
        epochs=epochs,
        seed=seed,
        pool=pool,
        undo_depth=undo_depth,
        value_range=value_range,
    )
    workspace = open_workspace(folder, device, detector)
    with terminal.progress_bar("Rebuilding") as progress, noting_detector(new, detector):
        given |= given_settings(detector=workspace.detector)
        learner = workspace.rebuild(new, progress=progress, **given)
    show_classes(learner, f"Rebuilt in {new}")
