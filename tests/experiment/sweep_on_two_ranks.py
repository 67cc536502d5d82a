"""Checks of a sweep that both ranks of `torchrun --nproc-per-node 2` make together."""

import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pandas
import pytest
import torch.distributed as dist
from sweeping import sweep, trained

from ucl_fast.experiment import checkpoint

dist.init_process_group("gloo")
GROUP, RANK = dist.group.WORLD, dist.get_rank()


def check_a_run_that_outlasts_the_time_out():
    alone, names = sweep(order_seeds=[1, 2, 3]), []
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=4))

    def dawdle(name):
        names.append(name)
        time.sleep(6 * RANK)

    shared = sweep(order_seeds=[1, 2, 3], out="shared", on_run=dawdle, process_group=group)
    assert [name[-1] for name in names] == [["1", "3"], ["2"]][RANK]
    pandas.testing.assert_frame_equal(shared.frame, alone.frame)
    assert Path("shared/table.md").read_text(encoding="utf-8") == alone.to_markdown()


def check_an_error_stops_the_other_rank():
    class OwnError(Exception):
        """Cannot be pickled."""

    def fail(error):
        def on_epoch(epoch):
            if RANK:
                raise error
            time.sleep(0.05)  # These epochs would take many minutes.

        sweep({"a": trained(epochs=10_000)}, on_epoch=on_epoch, process_group=GROUP)

    with pytest.raises(FloatingPointError, match="diverged") as caught:
        fail(FloatingPointError("diverged"))
    assert "a-step2-order1-seed1" in caught.value.__notes__[0]
    with pytest.raises(OwnError if RANK else ChildProcessError, match="mine"):
        fail(OwnError("mine"))
    with pytest.raises(KeyboardInterrupt if RANK else ChildProcessError):
        fail(KeyboardInterrupt())


def check_mistakes_reach_both():
    with pytest.raises(ValueError, match="smaller step size"):
        sweep(step_size=2 + 5 * RANK, process_group=GROUP)
    with pytest.raises(ValueError, match="ranks 0 and 1 differ"):
        sweep(order_seeds=[RANK], process_group=GROUP)
    with pytest.raises(ValueError, match="give the group to sweep alone"):
        sweep({"a": trained(process_group=GROUP)}, process_group=GROUP)


def check_a_gpu_group_gets_one_of_gloo_beside_it():
    with mock.patch.object(dist, "get_backend", return_value="nccl"):
        for _ in range(2):
            assert set(sweep(tasks=1, process_group=GROUP).frame.n) == {3}


checkpoint.write_report = lambda *_: None
check_a_run_that_outlasts_the_time_out()
check_an_error_stops_the_other_rank()
check_mistakes_reach_both()
check_a_gpu_group_gets_one_of_gloo_beside_it()
dist.destroy_process_group()
print("all checks passed")
