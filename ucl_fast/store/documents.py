"""Reading and comparing stored JSON documents, and the format number of each kind."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ucl_fast.store.safe_files import read_file

FORMATS = {
    "learner": 4,
    "discovery": 3,
    "discovery_notes": 2,
    "review": 2,
    "manifest": 2,
    "checkpoint": 4,
    "results": 1,
    "export": 1,
}
"""The newest format of each kind of stored document. docs/reference/formats.md describes them."""


def read_json(path: Path, newest: int) -> dict[str, Any]:
    """Returns the JSON object in a file, whose "format" must be from 1 to `newest`.

    Raises:
        FileNotFoundError: If the file is missing.
        ValueError: If it is damaged, was not written by this library, or has a later format.
    """
    content = read_file(path)
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from None
    if not isinstance(value, dict) or type(value.get("format")) is not int:
        raise ValueError(f"{path} was not written by ucl_fast")
    if not 1 <= value["format"] <= newest:
        raise ValueError(
            f"{path} has format {value['format']}; this version reads up to {newest}, so upgrade it"
        )
    return value


@contextlib.contextmanager
def report_as_damaged(path: Path) -> Iterator[None]:
    """Turns the errors that a malformed document causes into a ValueError that names its file.

    A correct checksum does not prove the structure, since another program may have written both.
    """
    try:
        yield
    except (KeyError, IndexError, AttributeError, AssertionError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from None


def describe_differences(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """Returns the keys whose values differ, as text for a message. Short values are shown too.

    `theirs` was read from JSON, so `ours` is compared as JSON would give it back.
    """
    ours = json.loads(json.dumps(ours))
    listed = []
    for key in {**ours, **theirs}:
        if ours.get(key) != theirs.get(key):
            values = f" ({theirs.get(key)!r} there, {ours.get(key)!r} here)"
            listed.append(key + values if len(values) < 80 else key)
    return ", ".join(listed)
