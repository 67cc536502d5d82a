"""The options of the commands that can make a learner, and what they say when they do."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ucl_fast.cli.learner_folder import noting_detector, open_workspace
from ucl_fast.cli.options import BACKBONES, METHODS, given_settings

if TYPE_CHECKING:
    from ucl_fast.workspace.workspace import Workspace

_option = functools.partial(Option, rich_help_panel="For a new learner")
_OPTIONS = {
    "backbone": Annotated[
        str | None,
        _option(
            help=f"{BACKBONES}.",
            show_default="dinov2-small; none for embeddings",
        ),
    ],
    "method": Annotated[str | None, _option(help=f"{METHODS}.")],
    "image_size": Annotated[
        int | None, _option(help="The side that images are scaled to. Smaller is faster.")
    ],
    "memory": Annotated[int | None, _option(help="How many exemplars it keeps.")],
    "holdout": Annotated[
        float | None, _option(help="The share of each class kept out, if it trains.")
    ],
    "epochs": Annotated[int | None, _option(help="Epochs a task, if it trains.")],
    "seed": Annotated[int | None, _option(help="Fixes what is random.")],
    "value_range": Annotated[
        tuple[float, float] | None, _option(help="Black and white in deep grey images.")
    ],
    "pool": Annotated[
        int | None, _option(help="How many unlearned images it keeps for later discoveries.")
    ],
    "undo_depth": Annotated[
        int | None, _option(help="How many changes can be undone.", show_default="20")
    ],
}


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options of a new learner. Its `settings` then holds those given."""

    @functools.wraps(command)
    def wrapped(**arguments: Any) -> None:
        settings = given_settings(**{name: arguments.pop(name) for name in _OPTIONS})
        command(**arguments, settings=settings)

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "settings"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
        for name, kind in _OPTIONS.items()
    ]
    wrapped.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    wrapped.__annotations__ = {p.name: p.annotation for p in (*own, *added)}
    return wrapped


@contextlib.contextmanager
def announcing_new_learner(
    folder: Path, device: str | None, detector: str | None
) -> Iterator["Workspace"]:
    """Yields the workspace, and says if its learner is new, since the folder may be mistyped."""
    workspace = open_workspace(folder, device, detector)
    if is_new := not workspace.holds_learner():
        print(f"{workspace.folder} holds no learner, so a new one is begun.", flush=True)
    with noting_detector(folder, detector):
        yield workspace
    if is_new:
        print(
            f"Made a new learner in {workspace.folder.resolve()}. If you meant one that exists, "
            "check the folder's name."
        )
