"""Paths of images as they are stored: from the folder that holds the file which lists them."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path


def from_folder(paths: Iterable[str | None], folder: Path) -> list[str | None]:
    """Returns whole paths as relative ones, so that they move with the folder.

    One that shares only the root with the folder stays whole, since they do not move together.
    """
    real = folder.resolve()

    @functools.cache
    def route(directory: str) -> str:
        # A link above the folder is followed, and a link that lies beside the folder is not.
        for above in (Path(directory), *Path(directory).parents)[:-1]:
            if real.is_relative_to(above.resolve()):
                up = os.path.relpath(above.resolve(), real)
                return Path(up, Path(directory).relative_to(above)).as_posix() + "/"
        return directory.rstrip("/") + "/"

    def relative(path: str) -> str:
        directory, name = os.path.split(path)
        return route(directory).removeprefix("./") + name

    return [path and relative(path) for path in paths]


def whole(paths: Iterable[str | None], folder: Path) -> list[str | None]:
    """Returns the whole paths of what `from_folder` gave. A path that is whole stays as it is."""
    real = str(folder.resolve())
    return [path and os.path.normpath(os.path.join(real, path)) for path in paths]  # noqa: PTH118
