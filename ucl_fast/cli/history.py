"""The commands `history`, `undo` and `clear-history`."""

from typing import Annotated

from typer import Option

from ucl_fast.cli.learner_folder import OwnDetector, open_workspace
from ucl_fast.cli.options import Device, Folder


def history(folder: Folder, detector: OwnDetector = None) -> None:
    """List the changes that can be undone, the latest last."""
    changes = open_workspace(folder, "cpu", detector).load(needs_backbone=False).history
    for change in changes:
        print(f"{change.time}  {change.what}")
    if not changes:
        print("There is no change to undo.")


def undo(
    folder: Folder,
    device: Device = None,
    discard_edits: Annotated[
        bool, Option("--discard-edits", help="Go on though that loses an earlier review's work.")
    ] = False,
    detector: OwnDetector = None,
) -> None:
    """Take back the latest change."""
    change = open_workspace(folder, device, detector).undo(discard_edits=discard_edits)
    print(f"Undid the change of {change.time}: {change.what}")


def clear_history(folder: Folder, detector: OwnDetector = None) -> None:
    """Forget the changes that can be undone, and erase all removed rows from the folder now."""
    count = open_workspace(folder, "cpu", detector).clear_history()
    print(f"Changes that can no longer be undone: {count}. Removed rows are erased.")
