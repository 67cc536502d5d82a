"""The command `evaluate`, for a learner on labelled images or for detectors on a run."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import ucl_fast as uf
from ucl_fast.cli import own_code
from ucl_fast.cli.options import (
    ClassLevel,
    Column,
    Device,
    LabelColumn,
    Labels,
    Skip,
    given_settings,
    open_images,
    output_file,
)
from ucl_fast.experiment import tables, terminal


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
        _score_detectors(folder, detector, data, device)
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
    with terminal.progress_bar("Reading") as progress:
        learner, evaluation = workspace.evaluate(
            source,
            page,
            labels and FileLabels(map_npy(labels.expanduser())),
            progress=progress,
            **given_settings(accept=accept),
        )
    print(*evaluation_page.summarise_evaluation(evaluation), sep="\n")
    for title, rows in evaluation_page.tabulate_evaluation(evaluation, learner.names).items():
        terminal.show_table(title, rows)
    print(f"Page: {page}")


def _score_detectors(
    folder: Path, detectors: list[str] | None, data: str | None, device: str | None
) -> None:
    """Prints what `evaluate` finds on a run's folder."""
    from ucl_fast.experiment import evaluation

    named = own_code.load_detectors(detectors) if detectors else None
    with terminal.progress_bar("Steps") as progress:
        results = evaluation.evaluate(folder, named, data=data, device=device, progress=progress)
    if ood := results["average"]["ood"]:
        results["average"]["ood"] = dict(sorted(ood.items(), key=lambda pair: -pair[1]["auroc"]))
    terminal.show_results(results)
    for line in tables.explain_reasons(results.get("left_out", {})):
        print(line)
