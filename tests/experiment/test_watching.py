"""What a run shows as it trains: in TensorBoard, in a terminal and in a log file."""

import io
import sys

import pytest
from helpers import blobs
from rich.console import Console
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ucl_fast as uf
from ucl_fast.experiment import checkpoint
from ucl_fast.experiment import run as run_module
from ucl_fast.experiment.terminal import TrainingBars
from ucl_fast.training.ranks import Ranks

DATA = blobs(range(6), 20), blobs(range(6), 6, seed=1)


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr(checkpoint, "write_report", lambda *_: None)


def run(out, **options):
    learner = uf.Learner(backbone=None, method="finetune", epochs=3)
    options = {"step_size": 2, "detectors": ["knn"], "tensorboard": True} | options
    return uf.run(learner, DATA, out=out, **options)


def read_curve(folder, tag):
    points = EventAccumulator(str(folder)).Reload().Scalars(tag)
    return [point.step for point in points], [point.value for point in points]


def assert_has_each_point_once(folder, results):
    steps = results["steps"]
    losses = [loss for step in steps for loss in step["loss"]]
    assert read_curve(folder / "training", "loss") == ([*range(1, 10)], pytest.approx(losses))
    accuracies = pytest.approx([step["accuracy"] for step in steps])
    assert read_curve(folder / "results", "accuracy") == ([1, 2, 3], accuracies)
    aurocs = pytest.approx([step["ood"]["knn"]["auroc"] for step in steps[:2]])
    assert read_curve(folder / "results", "auroc/knn") == ([1, 2], aurocs)


@pytest.mark.parametrize("interval", [0, 60])
def test_a_resumed_run_has_each_point_once(tmp_path, monkeypatch, interval):
    monkeypatch.setattr(checkpoint, "INTERVAL", interval)
    rates = {}

    def stop_once(epoch):
        is_new = (epoch.task, epoch.epoch) not in rates
        rates[epoch.task, epoch.epoch] = epoch.lr
        if is_new and (epoch.task, epoch.epoch) == (2, 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, on_epoch=stop_once)
    assert read_curve(tmp_path / "tensorboard/training", "loss")[0] == [1, 2, 3, 4, 5]
    results = run(tmp_path, on_epoch=stop_once)
    assert run(tmp_path) == results
    assert_has_each_point_once(tmp_path / "tensorboard", results)
    assert read_curve(tmp_path / "tensorboard/training", "lr")[1] == pytest.approx(
        [*rates.values()]
    )


def test_steps_that_were_trained_without_it_are_written_too(tmp_path):
    run(tmp_path / "a", tasks=2, tensorboard=False)
    assert not (tmp_path / "a/tensorboard").exists()
    results = run(tmp_path / "b", start_from=tmp_path / "a")
    assert_has_each_point_once(tmp_path / "b/tensorboard", results)
    run(tmp_path / "a", tasks=2)
    assert read_curve(tmp_path / "a/tensorboard/training", "loss")[0] == [*range(1, 7)]


def test_only_the_first_rank_writes(tmp_path, monkeypatch):
    second = type("Second", (Ranks,), {"rank": 1})()
    monkeypatch.setattr(run_module, "ranks_of", lambda _: second)
    run(tmp_path)
    assert not (tmp_path / "tensorboard").exists()


def test_it_is_refused_before_training_without_a_folder_or_the_package(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="tensorboard is on, and out is None"):
        run(None)
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(ImportError, match=r"pip install 'ucl-fast\[tensorboard\]'"):
        run(tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("is_terminal", [False, True])
def test_the_bars_show_the_loss_and_the_time_left_of_a_resumed_task(is_terminal):
    file, now = io.StringIO(), [0]
    console = Console(file=file, force_terminal=is_terminal, width=80, get_time=lambda: now[0])
    bars = TrainingBars(console, "Task {}", "step ")
    for step in range(401, 601):
        now[0] += 1
        bars(2, step, 800)
        if step % 100 == 0:
            bars.show_epoch(uf.Epoch(task=2, epoch=step // 100, loss=1.25, lr=0.1, seconds=100))
    bars.close()
    if is_terminal:
        assert "loss 1.25 in epoch 6, 0:03:20 left" in file.getvalue()
    else:
        assert file.getvalue().splitlines()[1:] == [
            "Task 2: step 500 of 800, loss 1.25 in epoch 5, 0:05:00 left",
            "Task 2: step 600 of 800, loss 1.25 in epoch 5, 0:03:20 left",
        ]
