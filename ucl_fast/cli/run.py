"""The command `run`, for the paper's protocol."""

import csv
from pathlib import Path
from typing import Annotated

from typer import Option

from ucl_fast.cli import own_code
from ucl_fast.cli.options import Device
from ucl_fast.cli.run_options import (
    METHOD_HELP,
    Backbone,
    Data,
    Detectors,
    Epochs,
    FirstTask,
    ImageSize,
    RecipeName,
    Tasks,
    Tensorboard,
    TrueLabels,
    load_inputs,
    make_learner,
    numbered,
    resumable,
    torchrun_ranks,
    watching,
)
from ucl_fast.experiment import terminal


def run(
    data: Data = "digits",
    recipe: RecipeName = None,
    method: Annotated[str | None, Option(help=METHOD_HELP)] = None,
    backbone: Backbone = None,
    detector: Detectors = None,
    step_size: Annotated[int | None, Option(help="Classes in each task.")] = None,
    first_task: FirstTask = None,
    tasks: Tasks = None,
    epochs: Epochs = None,
    seed: Annotated[int | None, Option(help="Fixes the learner.")] = None,
    order_seed: Annotated[int | None, Option(help="Fixes the order of the classes.")] = None,
    class_order: Annotated[
        str | None,
        Option(help="All the classes' names or labels, with commas, in place of --order-seed."),
    ] = None,
    image_size: ImageSize = None,
    device: Device = None,
    out: Annotated[
        Path | None,
        Option(help="The run's folder. A run that it holds goes on.", show_default="one in runs/"),
    ] = None,
    true_labels: TrueLabels = False,
    start_from: Annotated[
        Path | None,
        Option(help="Another run's folder. Tasks that both runs share are not trained again."),
    ] = None,
    tensorboard: Tensorboard = False,
) -> None:
    """Learn task after task, and report how well each detector tells known from novel."""
    from ucl_fast.experiment.checkpoint import OtherRunError
    from ucl_fast.experiment.run import run as run_protocol

    with torchrun_ranks(device) as (group, device, is_first), resumable():
        dataset, settings = load_inputs(data, recipe, backbone)
        settings = settings.replace(
            step_size=step_size,
            first_task=first_task,
            tasks=tasks,
            epochs=epochs,
            seed=seed,
            order_seed=order_seed,
            class_order=None
            if class_order is None
            else _read_order(class_order, dataset.class_names),
            image_size=image_size,
            true_labels=true_labels or None,
        )
        detectors = own_code.load_detectors(detector) if detector else None
        name = f"{Path(dataset.name).stem}-{own_code.short_name(method or settings.method)}"
        name += "-true-labels" * settings.true_labels
        for folder in [out] if out else numbered(Path("runs", name)):
            learner = make_learner(
                settings,
                dataset,
                method=method,
                backbone=backbone,
                device=device,
                process_group=group,
            )
            try:
                with watching(is_shown=is_first) as shown:
                    results = run_protocol(
                        learner,
                        dataset,
                        **settings.run_arguments(),
                        detectors=detectors,
                        out=folder,
                        start_from=start_from,
                        tensorboard=tensorboard,
                        **shown,
                    )
                break
            except OtherRunError:
                if out:
                    raise
    if is_first:
        terminal.show_results(results)
        print(f"Results: {folder / 'results.json'}\nReport:  {folder / 'report.html'}")


def _read_order(text: str, names: list[str]) -> list[int | str]:
    """Returns the classes of --class-order. Whole numbers are labels, unless all are names."""
    entries = [entry.strip() for entry in next(csv.reader([text], skipinitialspace=True), [])]
    are_names = {*entries} <= {*names}
    return [int(e) if e.removeprefix("-").isdecimal() and not are_names else e for e in entries]
