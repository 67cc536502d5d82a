"""The options that the commands for experiments share, and how they become a run's arguments."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ucl_fast.cli import own_code
from ucl_fast.cli.options import BACKBONES, METHODS, given_settings
from ucl_fast.experiment import terminal

if TYPE_CHECKING:
    from ucl_fast.data.datasets import Dataset
    from ucl_fast.experiment.recipes import Recipe
    from ucl_fast.learner.learner import Learner

RECIPE_HELP = "digits, short, paper or a TOML file. The other options change it."
METHOD_HELP = f"{METHODS}; or FILE.py:NAME for your own."
Data = Annotated[
    str,
    Option(
        help="digits, cifar100, a folder with train/ and test/, or an .npz with x_train, y_train, "
        "x_test, y_test."
    ),
]
RecipeName = Annotated[
    str | None, Option(help=RECIPE_HELP, show_default="digits for digits, else short")
]
Backbone = Annotated[
    str | None,
    Option(
        help=f"{BACKBONES}; or FILE.py:NAME for your own.",
        show_default="resnet32; none for embeddings",
    ),
]
Detectors = Annotated[
    list[str] | None,
    Option(
        help="A detector's name, or FILE.py:NAME for your own. Repeat it for more.",
        show_default="the paper's, and the method's own",
    ),
]
ImageSize = Annotated[
    int | None,
    Option(help="The side that images are scaled to.", show_default="the backbone's or the data's"),
]
FirstTask = Annotated[int | None, Option(help="Classes in the first, labelled task.")]
Tasks = Annotated[int | None, Option(help="Stop after this many tasks.")]
Epochs = Annotated[int | None, Option(help="Epochs in every task.")]
TrueLabels = Annotated[
    bool, Option("--true-labels", help="Learn every task from its true labels: an upper bound.")
]
Tensorboard = Annotated[
    bool, Option("--tensorboard", help="Write the loss, rate and results for TensorBoard.")
]


def load_inputs(
    data: str, recipe: str | None, backbone: str | None = None
) -> tuple["Dataset", "Recipe"]:
    """Returns what --data and --recipe name. A frozen backbone, or none, defaults to prototypes."""
    from ucl_fast.data.datasets import load_dataset
    from ucl_fast.experiment.recipes import load_recipe

    recipe = recipe or ("digits" if data == "digits" else "short")
    load_recipe(recipe)  # so that a mistake in it shows before a download
    dataset = load_dataset(data)
    is_pretrained = backbone not in (None, "resnet32") and not own_code.is_reference(backbone or "")
    is_frozen = is_pretrained or dataset.holds_embeddings()
    return dataset, load_recipe(recipe, "prototypes" if is_frozen else None)


def make_learner(
    recipe: "Recipe",
    dataset: "Dataset",
    *,
    method: str | None = None,
    backbone: str | None = None,
    device: str | None = None,
    **more: Any,
) -> "Learner":
    """Returns a new learner from a recipe, --method and --backbone. It shares no object.

    The recipe's seed fixes what a user's file draws, such as a backbone's first weights. `more`
    adds arguments of `Learner`, such as `process_group`.
    """
    defaults = {"backbone": None, "augment": False} if dataset.holds_embeddings() else {}
    given = given_settings(
        method=method and own_code.load_method(method, seed=recipe.seed),
        backbone=backbone and own_code.load_backbone(backbone, seed=recipe.seed),
    )
    return recipe.make_learner(device, **defaults | given | more)


@contextlib.contextmanager
def watching(heading: str = "", *, is_shown: bool = True) -> Iterator[dict[str, Any]]:
    """Yields the arguments of `run` that show one run's progress, if it is to be shown."""
    with terminal.training_bars(heading if is_shown else "") as bars:
        yield {"progress": bars, "on_epoch": bars.show_epoch} if is_shown else {}


@contextlib.contextmanager
def torchrun_ranks(device: str | None) -> Iterator[tuple[Any, str | None, bool]]:
    """Yields torchrun's process group, this rank's device, and whether it is the first rank."""
    if "LOCAL_RANK" not in os.environ:
        yield None, device, True
        return
    import torch
    import torch.distributed as dist

    on_gpu = torch.cuda.is_available() and device != "cpu"
    if on_gpu:
        torch.cuda.set_device(device := f"cuda:{os.environ['LOCAL_RANK']}")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    try:
        yield dist.group.WORLD, device, dist.get_rank() == 0
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def resumable() -> Iterator[None]:
    """Adds to any error or interrupt the note that the same command resumes the run."""
    try:
        yield
    except BaseException as stop:
        stop.add_note("the same command goes on from the last checkpoint")
        raise


def numbered(folder: Path) -> Iterator[Path]:
    """Yields the folder, and then the same name with -2, -3 and so on."""
    yield folder
    yield from (folder.with_name(f"{folder.name}-{n}") for n in itertools.count(2))
