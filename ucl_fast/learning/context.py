"""The surroundings of training: its device, its clock, and the global state that it must keep."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator

import torch

from ucl_fast.learning.allocator import warm_heap


def check_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        chosen = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise ValueError(f"device is {device!r}, which torch cannot use: {reason}") from None
    if chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}; the learner runs on the CPU and on CUDA")
    return chosen


@contextlib.contextmanager
def training_context(seed: int, device: torch.device) -> Iterator[None]:
    """Turns gradients on, and seeds torch's global generators until the way out.

    Our own code has generators of its own; a user's backbone or augmentation may use these.
    """
    cards = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(cards), torch.inference_mode(False), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        for card in cards:
            torch.cuda.default_generators[card].manual_seed(seed)
        # A caller's autocast would go on using its cached casts of the first step's weights.
        with warm_heap(), torch.autocast(device.type, enabled=False), _repeatable_cudnn():
            yield


@contextlib.contextmanager
def _repeatable_cudnn() -> Iterator[None]:
    """Some of cuDNN's backward passes add with float atomics, and its timed search varies."""
    cudnn = torch.backends.cudnn
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark = True, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before


class Clock:
    """Adds up the seconds spent in each named stage."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds: dict[str, float] = defaultdict(float)

    @property
    def seconds(self) -> dict[str, float]:
        return dict(self._seconds)

    @contextlib.contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self._seconds[stage] += time.perf_counter() - start
