"""The command that says which detector suits a model."""

from pathlib import Path
from typing import Annotated, Any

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
    open_images,
)
from ucl_fast.experiment import terminal

_MODEL = (
    "A learner's folder; FILE.py:NAME, a classifier or a function that returns one, for which the "
    "file is run; or an .npz of a model's features, logits and labels."
)


def rank(
    model: Annotated[str, Argument(help=_MODEL)],
    known: Annotated[
        Path | None,
        Argument(
            help="Labelled images for a learner; an .npz of inputs and labels for a classifier.",
            show_default="a part of a learner's own images",
        ),
    ] = None,
    novel: Annotated[
        Path | None,
        Option(help="Other classes, in the same form.", show_default="hold classes out in turn"),
    ] = None,
    train: Annotated[
        Path | None, Option(help="Rows to fit on, in that form.", show_default="half of the known")
    ] = None,
    detector: Annotated[
        list[str] | None,
        Option(
            help="A detector's name, or FILE.py:NAME for your own, for which the file is run. "
            "Repeat it for more.",
            show_default="all that apply",
        ),
    ] = None,
    folds: Annotated[int, Option(help="The turns in which classes are held out.")] = 5,
    seed: Annotated[int, Option(help="Fixes the turns and the halves.")] = 0,
    out: Annotated[Path, Option(help="The plot: a .png, .svg or .pdf.")] = Path("ranking.png"),
    labels: Labels = None,
    skip_unreadable: Skip = False,
    device: Device = None,
    input_column: Column = None,
    label_column: LabelColumn = None,
    class_level: ClassLevel = None,
) -> None:
    """Rank the novelty detectors on your model and your data."""
    from ucl_fast.data.arrays import map_npy
    from ucl_fast.ranking.ranking import check_plot_path

    out, path = check_plot_path(out), Path(model).expanduser()
    named = own_code.load_detectors(detector) if detector else None
    reading = skip_unreadable, input_column, label_column, class_level
    rows: Any = known
    others: Any = novel
    if path.is_dir():
        given = uf.Workspace(path, device=device).load()
        rows = known and open_images(known, *reading, labelled="train")
        others = novel and open_images(novel, skip_unreadable, input_column, labelled="train")
    elif any(option not in (None, False) for option in reading):
        raise ValueError("the options for folders and tables are for a learner's images")
    elif own_code.is_reference(model):
        given = _classifier(model, device)
    elif path.suffix.lower() != ".npz" or not path.is_file():
        raise ValueError(f"{model} is not a learner's folder, FILE.py:NAME or an .npz file")
    elif known is not None or device is not None:
        raise ValueError(f"{model} holds the known rows, so KNOWN and --device are not for it")
    else:
        given, rows = None, path
    with terminal.progress_bar("Ranking") as progress:
        ranking = uf.rank_detectors(
            given,
            rows,
            others,
            labels=labels and map_npy(labels.expanduser()),
            train=train,
            detectors=named,
            folds=folds,
            seed=seed,
            progress=progress,
        )
    terminal.show_table("", ranking.table())
    print(*ranking.remarks(), sep="\n")
    ranking.plot(out)
    print(f"Plot: {out}")


def _classifier(reference: str, device: str | None) -> Any:
    """Returns the module that FILE.py:NAME names or makes, on the device."""
    import torch

    from ucl_fast.training.context import check_device

    with own_code.running(reference, "classifier") as found:
        made = found if isinstance(found, torch.nn.Module) else found()
    if not isinstance(made, torch.nn.Module):
        name = reference.rpartition(":")[2]
        raise TypeError(f"{name}() returned a {type(made).__name__}; expected a torch.nn.Module")
    return made.to(check_device(device))
