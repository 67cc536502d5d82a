"""Checksums of bytes and of JSON documents. They find accidents, and are no signature."""

import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any


def hash_bytes(content: bytes) -> str:
    """Returns the SHA-256 of the bytes, in hexadecimal."""
    return hashlib.sha256(content).hexdigest()


def add_checksum(
    values: Mapping[str, Any], default: Callable[[Any], Any] | None = None
) -> dict[str, Any]:
    """Returns the values as plain JSON, with a "checksum" of all the others.

    The checksum is of the values and not of their text, so line ends and spacing may change.

    Args:
        values: The document. A checksum that it has already is replaced.
        default: Converts other objects to JSON values, as for `json.dumps`.
    """
    content = {key: value for key, value in values.items() if key != "checksum"}
    plain = json.loads(json.dumps(content, default=default))
    return {**plain, "checksum": hash_bytes(json.dumps(plain, sort_keys=True).encode())}


def verify_checksum(values: Mapping[str, Any], path: Path) -> None:
    """Raises a ValueError if the document that was read from `path` has no correct checksum."""
    if values.get("checksum") != add_checksum(values)["checksum"]:
        raise ValueError(f"{path} was altered or is damaged: its checksum is wrong")
