"""Shares long jobs among ranks, each of which takes the next whole job when it is free."""

import pickle
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from ucl_fast.training.ranks import Ranks

_T = TypeVar("_T")
_Job = TypeVar("_Job")
_BEAT = 0.2  # The ranks exchange their news after at most this many seconds.


class _News(NamedTuple):
    """A job's result, or the error that ended a rank's work."""

    job: int = -1
    result: Any = None
    error: Exception | None = None


class JobQueue:
    """Hands out jobs to the ranks of a group. With no group, this process does them all.

    A thread on each rank exchanges news with the others several times a second, so that no
    collective call waits for a job, however long that takes.
    """

    def __init__(self, group: Any) -> None:
        self.size = Ranks(group).size
        if self.size > 1 and "gloo" not in dist.get_backend(group):
            # On the GPU, the thread's calls would come between the job's, and break a CUDA graph.
            members = dist.get_process_group_ranks(group)
            group = dist.new_group(members, backend="gloo", use_local_synchronization=True)
        self._ranks = Ranks(group)
        self._error: Exception | None = None

    def check(self) -> None:
        """Raises another rank's error, if there is one. A long job calls this now and then."""
        if self._error is not None:
            raise self._error

    def on_each(self, work: Callable[[], _T]) -> list[_T]:
        """Runs `work` once on each rank, and gives every rank all the results, or an error."""
        return self.map(lambda _: work(), range(self.size))

    def on_first(self, work: Callable[[], _T]) -> _T:
        """Runs `work` on the first rank alone, and gives every rank its result or its error."""
        return self.map(lambda _: work(), [0])[0]

    def map(self, work: Callable[[_Job], _T], jobs: Sequence[_Job]) -> list[_T]:
        """Gives every rank each job's result, or an error. Rank i starts with job i."""
        if self.size == 1:
            return [work(job) for job in jobs]
        inbox: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        outbox: queue.SimpleQueue[_News] = queue.SimpleQueue()
        results: dict[int, _T] = {}
        arguments = len(jobs), inbox, outbox, results
        thread = threading.Thread(target=self._exchange, args=arguments, daemon=True)
        thread.start()
        try:
            while (job := inbox.get()) is not None:
                outbox.put(_News(job, work(jobs[job])))
        except BaseException as error:
            outbox.put(_News(error=_as_sendable(error, self._ranks.rank)))
            raise
        finally:
            thread.join()
        self.check()
        return [results[job] for job in range(len(jobs))]

    def _exchange(
        self,
        n_jobs: int,
        inbox: "queue.SimpleQueue[int | None]",
        outbox: "queue.SimpleQueue[_News]",
        results: dict[int, Any],
    ) -> None:
        """Runs until all jobs end or one fails. All ranks hear the same, and so deal alike."""
        waiting, free = iter(range(n_jobs)), list(range(self.size))
        try:
            while len(results) < n_jobs:
                for rank, job in zip(free, waiting, strict=False):
                    if rank == self._ranks.rank:
                        inbox.put(job)
                try:
                    own = outbox.get(timeout=_BEAT)
                except queue.Empty:
                    own = None
                heard: list[_News | None] = [None] * self.size
                dist.all_gather_object(heard, own, group=self._ranks.group)
                free = [rank for rank, news in enumerate(heard) if news]
                for news in filter(None, heard):
                    if news.error is not None:
                        raise news.error
                    results[news.job] = news.result
        except Exception as error:  # The collective call itself raises if a rank has died.
            self._error = error
        finally:
            inbox.put(None)


def _as_sendable(error: BaseException, rank: int) -> Exception:
    """Returns a copy of the error for the other ranks, or its text if it cannot be pickled."""
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = None
    if not isinstance(copy, Exception):
        return ChildProcessError(f"rank {rank} stopped with {error!r}")
    copy.add_note(f"It was raised on rank {rank}.")
    return copy
