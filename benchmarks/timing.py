"""One way of timing, for us and for every peer."""

import statistics
import time
from collections.abc import Callable

import torch

PAUSE = 0.2  # thread pools spin for up to 0.2 s after their last job
BUDGET = 0.12  # seconds of timed calls in a turn
TURNS = 3


def waited(call: Callable[[], object]) -> Callable[[], object]:
    """The call, with a wait for the GPU if it is in use."""
    if not torch.cuda.is_initialized():
        return call

    def run() -> object:
        result = call()
        torch.cuda.synchronize()
        return result

    return run


def warm_up(call: Callable[[], object]) -> tuple[object, int]:
    """The call's answer, and how many rounds fill the budget: 1 to 2,000."""
    time.sleep(PAUSE)
    start, calls = time.perf_counter(), 0
    while (spent := time.perf_counter() - start) < BUDGET / 2:
        answer = call()
        calls += 1
    return answer, max(1, min(2000, int(BUDGET * calls / spent)))


def timed(call: Callable[[], object], rounds: int) -> list[float]:
    seconds = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def times(call: Callable[[], object]) -> list[float]:
    call = waited(call)
    return timed(call, max(3, warm_up(call)[1]))


def take_turns(
    calls: dict[str, Callable[[], object]],
) -> tuple[dict[str, object], dict[str, float]]:
    """Each call's answer and median time.

    A machine's speed drifts, so the calls take several turns, each after a pause and a warm-up.
    """
    answers, seconds = {}, {name: list[float]() for name in calls}
    slowest = 0.0
    for turn in range(TURNS):
        for name, call in calls.items():
            if turn == 0 or seconds[name][0] < BUDGET:  # a long call is its own warm-up
                answers[name], rounds = warm_up(waited(call))
            else:
                time.sleep(PAUSE)
                rounds = 1
            seconds[name].append(statistics.median(timed(waited(call), rounds)))
            slowest = max(slowest, seconds[name][-1])
        if slowest > 2:
            break
    return answers, {name: statistics.median(values) for name, values in seconds.items()}
