"""The command `evaluate`, for a learner on labelled images or for detectors on a run."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ucl_fast.cli import own_code
from ucl_fast.cli.learner_folder import open_workspace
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
            "is run; repeat it for more. For a learner: your own detector again, if it has one.",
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
    method: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="With --data: the run's own method again.")
    ] = None,
    backbone: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="With --data: the run's own backbone again."),
    ] = None,
) -> None:
    """Judge a learner on labelled images, by class. Or score new detectors on a finished run."""
    if images is None:
        others = out, accept, labels, input_column, label_column, class_level
        is_learner = (folder / "learner.json").exists() and not (folder / "results.json").exists()
        if is_learner or skip_unreadable or any(option is not None for option in others):
            raise ValueError(
                "no images were given; expected evaluate MODEL IMAGES, or evaluate RUN with no "
                "option but --detector, --data, --method, --backbone and --device"
            )
        own = given_settings(
            method=method and own_code.load_method(method),
            backbone=backbone and own_code.load_backbone(backbone),
        )
        _score_detectors(folder, detector, data=data, device=device, **own)
        return
    if detector and (len(detector) > 1 or not own_code.is_reference(detector[0])):
        raise ValueError(
            "--detector is for a run's folder alone; a learner has its own, which is given again "
            "only as one FILE.py:NAME"
        )
    if for_run := given_settings(data=data, method=method, backbone=backbone):
        option = next(iter(for_run))
        raise ValueError(f"--{option} is for a run's folder alone; a learner is judged on IMAGES")
    from ucl_fast.data.arrays import FileLabels, map_npy
    from ucl_fast.workspace.reports import evaluation_page

    workspace = open_workspace(folder, device, detector[0] if detector else None)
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


def _score_detectors(folder: Path, detectors: list[str] | None, **options: Any) -> None:
    """Prints what `evaluate` finds on a run's folder."""
    from ucl_fast.experiment import evaluation

    named = own_code.load_detectors(detectors) if detectors else None
    with terminal.progress_bar("Steps") as progress:
        results = evaluation.evaluate(folder, named, progress=progress, **options)
    if ood := results["average"]["ood"]:
        results["average"]["ood"] = dict(sorted(ood.items(), key=lambda pair: -pair[1]["auroc"]))
    terminal.show_results(results)
    for line in tables.explain_reasons(results.get("left_out", {})):
        print(line)
