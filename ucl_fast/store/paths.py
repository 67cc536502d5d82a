"""Converts the paths of images to and from their stored form, which is relative to a folder."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path


def make_relative(paths: Iterable[str | None], folder: Path) -> list[str | None]:
    """Returns absolute paths as paths relative to the folder, so that they move with it.

    A path that shares only the root with the folder stays absolute: the two do not move together.
    """
    real_folder = folder.resolve()

    @functools.cache
    def relative_directory(directory: str) -> str:
        # A link above the folder is followed, and a link that lies beside the folder is not.
        for ancestor in (Path(directory), *Path(directory).parents)[:-1]:
            if real_folder.is_relative_to(ancestor.resolve()):
                up = os.path.relpath(ancestor.resolve(), real_folder)
                return Path(up, Path(directory).relative_to(ancestor)).as_posix() + "/"
        return directory.rstrip("/") + "/"

    def relative_path(path: str) -> str:
        directory, name = os.path.split(path)
        return relative_directory(directory).removeprefix("./") + name

    return [path and relative_path(path) for path in paths]


def make_absolute(paths: Iterable[str | None], folder: Path) -> list[str | None]:
    """Returns paths that are relative to the folder as absolute ones. An absolute one stays."""
    start = str(folder.resolve())
    return [path and os.path.normpath(os.path.join(start, path)) for path in paths]  # noqa: PTH118
