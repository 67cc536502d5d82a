"""Times calls in one way, for us and for every peer."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

PAUSE = 0.2  # Thread pools spin for up to this many seconds after their last job.
BUDGET = 0.12  # A turn times its call for about this many seconds.
TURNS = 3
SLOW = 2  # If a call takes more seconds than this, there is only one turn.


def synchronised(call: Callable[[], object]) -> Callable[[], object]:
    """Makes the call wait until the GPU has finished, if a GPU is in use."""
    if not torch.cuda.is_initialized():
        return call

    def run() -> object:
        result = call()
        torch.cuda.synchronize()
        return result

    return run


def warm_up(call: Callable[[], object]) -> tuple[object, int]:
    """Returns the call's answer, and how many rounds of it fill `BUDGET`, from 1 to 2,000."""
    time.sleep(PAUSE)
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < BUDGET / 2:
        answer = call()
        calls += 1
    return answer, max(1, min(2000, int(BUDGET * calls / spent)))


def time_once(call: Callable[..., object], *arguments: object) -> tuple[Any, float]:
    """Returns the answer and the seconds of a single call, with no warm-up."""
    start = time.perf_counter()
    answer = call(*arguments)
    return answer, time.perf_counter() - start


def time_rounds(call: Callable[[], object], rounds: int) -> list[float]:
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def sample_times(call: Callable[[], object]) -> list[float]:
    """Warms the call up, and returns the seconds of at least three rounds of it."""
    call = synchronised(call)
    return time_rounds(call, max(3, warm_up(call)[1]))


def take_turns(
    calls: dict[str, Callable[[], object]],
) -> tuple[dict[str, object], dict[str, float]]:
    """Returns each call's answer and its median time.

    A machine's speed drifts, so the calls take several turns, each after a pause and a warm-up.
    """
    answers, seconds = {}, {name: list[float]() for name in calls}
    slowest = 0.0
    for turn in range(TURNS):
        for name, call in calls.items():
            if turn == 0 or seconds[name][0] < BUDGET:  # A long call needs one warm-up only.
                answers[name], rounds = warm_up(synchronised(call))
            else:
                time.sleep(PAUSE)
                rounds = 1
            seconds[name].append(statistics.median(time_rounds(synchronised(call), rounds)))
            slowest = max(slowest, seconds[name][-1])
        if slowest > SLOW:
            break
    return answers, {name: statistics.median(values) for name, values in seconds.items()}
