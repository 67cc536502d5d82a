"""A driver for Triton whose launches run the compiled PTX on CPU tensors."""

import contextlib
import ctypes
import importlib.util
import platform
import shutil
import struct
from collections.abc import Iterator
from typing import Any

import torch

from ptx.build import CACHE, COMPILERS
from ptx.decode import Kernel
from ptx.launch import Launch, Settings, run

CARDS = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227}  # each one's shared memory for a block, in KB


class Driver:
    """Stands in for a card of this compute capability. `settings` may change between launches."""

    def __init__(self, capability: int, settings: Settings) -> None:
        self.capability, self.settings = capability, settings
        self._recordings: list[list[Launch]] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Launch]]:
        """Yields a list that gets the counts of each launch inside the block."""
        self._recordings.append([])
        try:
            yield self._recordings[-1]
        finally:
            self._recordings.pop()

    @contextlib.contextmanager
    def with_poisoned_memory(self) -> Iterator[None]:
        """Makes `torch.empty` fill with NaN or the largest integer, so a missing store shows."""
        before = torch.get_deterministic_debug_mode()
        torch.set_deterministic_debug_mode("warn")
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(before)

    def _launch(self, kernel: Kernel, grid: Any, metadata: Any, arguments: dict[str, Any]) -> None:
        counts = run(kernel, grid, metadata.num_warps, metadata.shared, arguments, self.settings)
        for recording in self._recordings:
            recording.append(counts)

    # The rest is what Triton asks of a driver.

    @property
    def utils(self) -> "Driver":
        return self

    def get_current_device(self) -> int:
        return self.capability  # Triton keeps compiled kernels by device

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_current_target(self) -> Any:
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_device_properties(self, device: int) -> dict[str, int]:
        return {"max_shared_mem": CARDS[device] * 1024}

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[Any, ...]:
        """Returns the module, the function, its registers and spills, and the most threads."""
        return name, Kernel(binary.decode()), 0, 0, 1024

    def unload_module(self, module: str) -> None:
        pass

    def launcher_cls(self, source: Any, metadata: Any) -> Any:
        from triton.runtime import driver

        if metadata.num_ctas != 1 or metadata.global_scratch_size:
            raise NotImplementedError("clusters and scratch memory are not supported")

        def launcher(x: int, y: int, z: int, stream: int, kernel: Kernel, *rest: Any) -> None:
            given = zip(source.signature.items(), rest[4:], strict=True)  # after Triton's hooks
            arguments = {name: _packed(v, kind) for (name, kind), v in given if kind != "constexpr"}
            driver.active._launch(kernel, (x, y, z), metadata, arguments)  # it may outlive `self`

        return launcher


def _packed(value: Any, kind: str) -> Any:
    """Returns a scalar as the bytes of its Triton type, and anything else as it is."""
    code = {"fp16": "e", "fp32": "f", "fp64": "d", "i32": "i", "i64": "q"}.get(kind)
    if kind == "fp32":
        value = ctypes.c_float(value).value  # which overflows to infinity, where struct would raise
    return struct.pack(code, value) if code else value


def problem() -> str:
    """Returns why the executor cannot run on this machine, or ""."""
    if importlib.util.find_spec("triton") is None:
        return "the PTX executor needs Triton"
    if platform.machine() != "x86_64" or not all(shutil.which(c[0]) for c in COMPILERS.values()):
        return "the PTX executor needs GCC on x86-64"
    return ""


def install(capability: int = 80, settings: Settings | None = None) -> Driver:
    """Makes Triton compile for that card and run on the CPU, for the rest of the process."""
    import triton
    from triton.backends.nvidia.compiler import CUDABackend

    # The PTX stands in for the cubin, so these kernels must stay out of Triton's usual cache.
    triton.knobs.propagate_env = False  # child processes keep theirs
    triton.knobs.cache.dir = str(CACHE / "triton")
    CUDABackend.make_cubin = lambda self, ptx, *_: ptx.encode()
    driver = Driver(capability, settings or Settings())
    triton.runtime.driver.set_active(driver)
    return driver
