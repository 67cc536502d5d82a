"""The processes that share one learner's work. Without a group there is one."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ucl_fast.ops.kmeans.distributed_steps import check_process_group

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    """The collective calls of a `torch.distributed` group. With no group they do nothing."""

    group: Any = None

    def __post_init__(self) -> None:
        check_process_group(self.group, "process_group")

    @property
    def size(self) -> int:
        return 1 if self.group is None else dist.get_world_size(self.group)

    @property
    def rank(self) -> int:
        return 0 if self.group is None else dist.get_rank(self.group)

    def agree(self, value: Tensor) -> Tensor:
        """Returns the first rank's value, since other processors may round and decide otherwise."""
        if self.group is not None:
            value = value.contiguous()
            dist.broadcast(value, group=self.group, group_src=0)
        return value

    def on_first(self, work: Callable[[], _T]) -> _T:
        """Runs `work` on the first rank alone, and gives every rank its result or its error."""
        if self.group is None:
            return work()
        outcome: list[Any] = [None, None, self.rank == 0]  # result, error, has ended
        if self.rank == 0:
            with self._keeping_others_waiting():
                try:
                    outcome[0] = work()
                except Exception as error:
                    outcome[1] = error
            dist.broadcast_object_list(outcome, group=self.group, group_src=0)
        while not outcome[2]:
            dist.broadcast_object_list(outcome, group=self.group, group_src=0)
        if outcome[1] is not None:
            raise outcome[1]
        result: _T = outcome[0]
        return result

    @contextlib.contextmanager
    def _keeping_others_waiting(self) -> Iterator[None]:
        """Broadcasts "not yet" every second, since a rank that hears nothing times out."""
        ended = threading.Event()
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

        def beat() -> None:
            with torch.cuda.device(gpu):  # NCCL sends from the thread's device
                while not ended.wait(1):
                    dist.broadcast_object_list([None, None, False], group=self.group, group_src=0)

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def mean(self, value: Tensor) -> Tensor:
        """Returns the mean of `value` over the ranks. It overwrites `value` with the sum."""
        if self.group is not None:
            dist.all_reduce(value, group=self.group)
        return value / self.size

    def map(self, work: Callable[[Tensor], Tensor], batches: Sequence[Tensor]) -> Tensor:
        """Applies `work` to each batch and concatenates the results, on every rank.

        The ranks take the batches in turn. `work` returns one row for each row of its batch.
        """
        if len(batches) < self.size or self.group is None:
            return torch.cat([work(batch) for batch in batches])
        results = torch.cat([work(batch) for batch in batches[self.rank :: self.size]])
        whole = results.new_zeros(sum(map(len, batches)), *results.shape[1:])
        places = whole.split([len(batch) for batch in batches])[self.rank :: self.size]
        for place, rows in zip(
            places, results.split([len(place) for place in places]), strict=True
        ):
            place.copy_(rows)
        dist.all_reduce(whole, group=self.group)
        return whole


ALONE = Ranks()
