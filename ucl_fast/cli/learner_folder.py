"""Opens a command's learner, and hands it again a detector of the user's own.

A learner's folder holds no code, and only a file that the command line names is ever run. The
folder has a note of where the detector was, which is read for nothing but the refusal's advice.
"""

import contextlib
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import ucl_fast as uf
from ucl_fast.cli import own_code

if TYPE_CHECKING:
    from ucl_fast.workspace.workspace import Workspace

_NOTE = "detector.txt"
OwnDetector = Annotated[
    str | None,
    Option(metavar="FILE.py:NAME", help="Your own detector again, if the learner has one."),
]
NewDetector = Annotated[
    str | None,
    Option(
        help="A new learner's detector: a name, or FILE.py:NAME for your own, which every later "
        "command then needs too.",
        show_default="the method's",
    ),
]


def open_workspace(folder: Path, device: str | None, detector: str | None) -> "Workspace":
    """Returns the workspace of FOLDER, --device and --detector, or says how to give the last."""
    workspace = uf.Workspace(
        folder, device=device, detector=own_code.load_detector(detector) if detector else None
    )
    if not detector and (name := workspace.own_detector_name()):
        noted = _read_note(workspace.folder)
        advice = shlex.quote(noted) if noted else f"FILE.py:NAME, where NAME is or makes a {name}"
        raise ValueError(
            f"the learner in {folder} has a detector of your own, and a folder holds no code; to "
            f"run your file and use it again, add --detector {advice}"
        )
    return workspace


def spell_command(name: str, folder: Path, detector: str | None) -> str:
    """Returns how to type a later command on this learner."""
    own = ["--detector", detector] if detector and own_code.is_reference(detector) else []
    return shlex.join(["ucl-fast", name, str(folder), *own])


@contextlib.contextmanager
def noting_detector(folder: Path, detector: str | None) -> Iterator[None]:
    """Notes where a user's detector is, once the block has saved a learner with it."""
    from ucl_fast.store.safe_files import write_atomically

    yield
    if detector and own_code.is_reference(detector):
        file, name = detector.rsplit(":", 1)
        folder = folder.expanduser().resolve()
        relative = os.path.relpath(Path(file).expanduser().resolve(), folder)
        write_atomically(folder / _NOTE, os.fsencode(f"{relative}:{name}\n"))


def _read_note(folder: Path) -> str | None:
    """Returns the noted FILE.py:NAME from the working folder, if that file is still there."""
    with contextlib.suppress(OSError, ValueError):
        file, name = (folder / _NOTE).read_text(encoding="utf-8").strip().rsplit(":", 1)
        path = (folder / file).resolve()
        if path.is_file() and path.suffix == ".py" and name.isidentifier() and file.isprintable():
            return f"{path.relative_to(Path.cwd()) if Path.cwd() in path.parents else path}:{name}"
    return None
