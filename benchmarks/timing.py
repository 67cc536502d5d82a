"""One way of timing, for us and for every peer."""

import time
from collections.abc import Callable

import torch

PAUSE = 0.25  # thread pools spin for up to 0.2 s after their last job
BUDGET = 0.4


def waited(call: Callable[[], object]) -> Callable[[], object]:
    """The call, with a wait for the card if it is in use."""
    if not torch.cuda.is_initialized():
        return call

    def run() -> object:
        result = call()
        torch.cuda.synchronize()
        return result

    return run


def rounds_for(call: Callable[[], object]) -> int:
    """Warms the call up, and returns how many rounds fill the budget: 3 to 2,000."""
    time.sleep(PAUSE)
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < BUDGET / 4:
        call()
        calls += 1
    return max(3, min(2000, int(BUDGET * calls / spent)))


def times(call: Callable[[], object]) -> list[float]:
    call = waited(call)
    seconds = []
    for _ in range(rounds_for(call)):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds
