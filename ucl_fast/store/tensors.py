"""Named tensors as safetensors files, and JSON values as tensors."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ucl_fast.store.checksums import hash_bytes
from ucl_fast.store.safe_files import read_file


def pack_tensors(tensors: Mapping[str, Tensor]) -> bytes:
    """Returns the content of a safetensors file. The tensors may share memory or be on a GPU."""
    dense = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    return safetensors.torch.save(dense)


def read_tensors(path: Path, checksum: str | None) -> dict[str, Tensor]:
    """Returns the tensors of a safetensors file, whose SHA-256 must be `checksum` if one is given.

    Raises:
        FileNotFoundError: If the file is missing.
        ValueError: If it is damaged.
    """
    content = read_file(path)
    if checksum not in (None, hash_bytes(content)):
        raise ValueError(f"{path} is cut short or damaged: its checksum is wrong")
    try:
        return safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from None


def select_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Returns the tensors whose names start with the prefix and a dot, with those two removed."""
    start = f"{prefix}."
    return {name.removeprefix(start): t for name, t in tensors.items() if name.startswith(start)}


def add_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Returns the tensors with the prefix and a dot before each name."""
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def bytes_by_row(values: Tensor) -> np.ndarray:
    """Returns each row's bytes, as a uint8 array of shape (rows, bytes in a row)."""
    flat = values.detach().cpu().contiguous().view(-1).view(torch.uint8)
    return flat.numpy().reshape(len(values), len(flat) // max(1, len(values)))


def json_to_tensor(value: Any) -> Tensor:
    """Returns a JSON value as a uint8 tensor, compressed with zlib."""
    return torch.frombuffer(bytearray(zlib.compress(json.dumps(value).encode())), dtype=torch.uint8)


def tensor_to_json(tensor: Tensor) -> Any:
    """Returns the JSON value that a tensor of compressed bytes holds."""
    return json.loads(zlib.decompress(tensor.numpy().tobytes()))
