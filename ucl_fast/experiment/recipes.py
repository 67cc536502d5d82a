"""Recipes, which are the settings of a run, chosen by name or read from a TOML file."""

import dataclasses
import difflib
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ucl_fast.data.images.augment import CropFlip
from ucl_fast.experiment.class_order import LUCIR_SEED
from ucl_fast.learner.learner import Learner


@dataclass(frozen=True)
class Recipe:
    """The arguments of `Learner`, `CropFlip` and `run` for one run. Defaults are the paper's."""

    method: str = "distill"
    step_size: int = 10
    first_task: int | None = None
    tasks: int | None = None
    seed: int = 0
    order_seed: int | None = LUCIR_SEED
    class_order: list[int | str] | None = None
    image_size: int | None = None
    memory: int = 2000
    holdout: float = 0.0
    clusterer: str | None = None
    epochs: int = 120
    first_epochs: int | None = None
    batch_size: int = 128
    lr: float = 0.1
    momentum: float = 0.9
    weight_decay: float = 5e-4
    schedule: str = "step"
    pad: int | None = None
    flip: bool = True
    mixed_precision: bool = False
    cuda_graph: bool = False
    true_labels: bool = False

    def replace(self, **settings: Any) -> "Recipe":
        """Returns a copy with the settings that are not None.

        `epochs` alone sets every task's, and `class_order` alone takes the place of the seed.
        """
        given = {key: value for key, value in settings.items() if value is not None}
        if "epochs" in given:
            given.setdefault("first_epochs", None)
        if "class_order" in given:
            given.setdefault("order_seed", None)
        return dataclasses.replace(self, **given)

    def run_arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments for `run`."""
        keys = ("step_size", "first_task", "tasks", "order_seed", "true_labels")
        stated = {} if self.class_order is None else {"class_order": self.class_order}
        return {key: getattr(self, key) for key in keys} | stated

    def make_learner(self, device: str | None = None, **more: Any) -> Learner:
        """Returns a new learner. `more` adds arguments of `Learner`, or replaces the recipe's."""
        others = {*self.run_arguments(), "class_order", "pad", "flip"}
        settings = {key: value for key, value in vars(self).items() if key not in others}
        settings["augment"] = CropFlip(self.pad, self.flip)
        return Learner(**settings | more, device=device)


RECIPES = {
    "paper": Recipe(),
    "short": Recipe(first_epochs=20, epochs=7, schedule="one_cycle"),
    "digits": Recipe(
        first_task=6, step_size=2, first_epochs=20, epochs=8, schedule="one_cycle", flip=False
    ),
}


def load_recipe(source: str, method: str | None = None) -> Recipe:
    """Returns a named recipe, or reads a UTF-8 TOML file whose keys are fields of `Recipe`.

    A file changes the recipe that its `base` names, which is "short" by default.

    Args:
        source: A key of `RECIPES`, or the file's path.
        method: The method to use, unless the file names one.

    Raises:
        FileNotFoundError: If `source` is neither a name nor a file.
        ValueError: If the file is invalid, or has an unknown key or a value of the wrong type.
    """
    if source in RECIPES:
        return RECIPES[source].replace(method=method)
    path = Path(source).expanduser()
    if not path.is_file():
        raise FileNotFoundError(
            f"recipe {source!r} is neither a file nor one of {', '.join(RECIPES)}"
        )
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    if not settings:
        raise ValueError(f"{path} holds no settings")
    base = settings.pop("base", "short")
    if base not in list(RECIPES):
        raise ValueError(f"{path}: base is {base!r}; expected one of {', '.join(RECIPES)}")
    for key, value in settings.items():
        _check_setting(path, key, value)
    return RECIPES[base].replace(method=method).replace(**settings)


def _check_setting(path: Path, key: str, value: Any) -> None:
    """Raises a ValueError unless `Recipe` has this field, and the value has its type."""
    types: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(Recipe)}
    if key not in types:
        nearest = difflib.get_close_matches(key.lower(), [*types, "base"], n=1, cutoff=0)[0]
        raise ValueError(f"{path}: unknown key {key!r}; the nearest known one is {nearest!r}")
    checked: Any = {float: int | float, list[int | str] | None: list}
    allowed = checked.get(types[key], types[key])
    if not isinstance(value, allowed) or isinstance(value, bool) != (types[key] is bool):
        words: Any = {str: "text", str | None: "text", bool: "true or false", float: "a number"}
        expected = "a list" if allowed is list else words.get(types[key], "a whole number")
        raise ValueError(f"{path}: {key} is {value!r}; expected {expected}")
