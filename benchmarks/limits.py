"""Measures the least time that this machine needs to read data or to do multiply-adds."""

import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from timing import sample_times


@functools.cache
def _library() -> ctypes.CDLL:
    """Compiles limits.c for this processor, and loads it."""
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "limits.so")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        source = Path(__file__).with_suffix(".c")
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", built], check=True)
        library = ctypes.CDLL(str(built))
    library.read_all.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int, ctypes.c_int
    library.multiply_add.argtypes = ctypes.c_int64, ctypes.c_int, ctypes.c_void_p
    library.multiply_add.restype = ctypes.c_double
    return library


def read_seconds(data: torch.Tensor) -> float:
    """Returns the least time to read this very buffer, from whichever cache holds it."""
    if data.is_cuda:
        return min(sample_times(data.sum))
    repeats = max(1, 10**7 // data.numel())
    arguments = data.data_ptr(), data.nbytes // 4, repeats, torch.get_num_threads()
    return min(sample_times(lambda: _library().read_all(*arguments))) / repeats


@functools.cache
def multiply_adds_per_second(device: str, dtype: torch.dtype = torch.float32) -> float:
    """Returns the peak rate: from registers on the CPU, and of a large cuBLAS product on a GPU."""
    if device == "cuda":
        square = torch.randn(8192, 8192, device=device, dtype=dtype)
        return 8192**3 / min(sample_times(lambda: square @ square))
    sink = torch.tensor([0.5, 0.0])
    run = functools.partial(
        _library().multiply_add, 5_000_000, torch.get_num_threads(), sink.data_ptr()
    )
    return float(run()) / min(sample_times(run))
