"""The `ucl-fast` command. It turns arguments into calls, and errors and warnings into one line."""

import contextlib
import gc
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import typer

from ucl_fast.cli import (
    calibrate,
    check,
    classes,
    discover,
    evaluate,
    export,
    history,
    learn,
    own_code,
    rank,
    rebuild,
    review,
    run,
    share,
    sweep,
)

app = typer.Typer(
    help="Learn classes from unlabelled images, and detect the novel ones.",
    add_completion=False,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
)
_PANELS: dict[str, list[Any]] = {
    "Every week": [
        learn.learn,
        discover.discover,
        review.review,
        discover.regroup,
        discover.accept,
        discover.reject,
        discover.observe,
        learn.predict,
    ],
    "Corrections": [
        classes.classes,
        classes.move,
        classes.remove,
        history.history,
        history.undo,
        history.clear_history,
    ],
    "Judge and rebuild": [rank.rank, evaluate.evaluate, calibrate.calibrate, rebuild.rebuild],
    "Other tools": [share.share, share.correct, share.embed, export.export],
    "Experiments": [run.run, sweep.sweep, sweep.report, sweep.reproduce],
    "This machine": [check.check],
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command(rich_help_panel=_panel)(_command)
# These errors are told in one line. Any other is a bug, and keeps its traceback.
_REFUSALS = (ValueError, TypeError, OSError, FloatingPointError, ImportError, MemoryError)


class _Stopped(BaseException):
    """Raised on Ctrl-C or SIGTERM. Typer would swallow a KeyboardInterrupt and its notes."""


def _stop(number: int, _: object) -> None:
    raise _Stopped(number)


@contextlib.contextmanager
def _stoppable() -> Iterator[None]:
    """Turns Ctrl-C and SIGTERM into `_Stopped`, and restores their handlers afterwards."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, _stop) for n in (signal.SIGINT, signal.SIGTERM) if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _say(kind: str, message: object) -> None:
    print(f"ucl-fast: {kind}:", " ".join(str(message).split()), file=sys.stderr)


def main(arguments: list[str] | None = None) -> int:
    """Runs one command and returns its exit status: 1 for an error, and 2 for a wrong usage."""
    if arguments is None:  # The process is ours, so the collector need never visit torch's objects.
        gc.freeze()
    try:
        with _stoppable(), warnings.catch_warnings():
            warnings.simplefilter("default", UserWarning)
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            return int(app(arguments, prog_name="ucl-fast", standalone_mode=False) or 0)
    except _Stopped as stop:
        _say("stopped", " ".join(getattr(stop, "__notes__", ["run the command again to redo it"])))
        return 128 + int(stop.args[0])
    except typer.TyperException as error:
        message, status = error.format_message(), 2
    except Exception as error:
        trace = own_code.format_own_traceback(error)
        if not trace and not isinstance(error, _REFUSALS):
            raise
        print(trace, end="", file=sys.stderr)
        message, status = str(error) or type(error).__name__, 1
    if message:
        _say("error", message)
    return status
