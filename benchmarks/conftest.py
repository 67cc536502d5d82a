"""Times our calls beside their peers, checks that the answers agree, and reports the figures.

A benchmark reports through the `compare` or the `record` fixture. The figures are printed at the
end, and with --figures they are also stored in a machine's file. A test on a GPU has "cuda" in its
name or among its parameters.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import environment
import figure_file
import gpu
import numpy as np
import plot
import pytest
import table
import torch
from figure_file import OURS, Case, Machine
from threadpoolctl import threadpool_limits
from timing import take_turns

from ucl_fast.ops.backends import native
from ucl_fast.training.allocator import warm_heap

CASES: list[Case] = []
NOTES: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--large", action="store_true", help="add the large shapes")
    parser.addoption("--threads", type=int, default=2, help="for us and for every peer")
    parser.addoption("--isa", choices=native.supported_isas(), help="force an instruction set")
    parser.addoption("--embeddings", type=Path, help="an .npz of x_train, y_train, x_test, y_test")
    parser.addoption("--rows", type=Path, nargs="+", default=[], help=".npy files of embeddings")
    parser.addoption("--images", type=Path, help="an .npz of CIFAR-100, to train a ResNet-32 on")
    parser.addoption("--table", type=Path, help="write this run's tables here, and a .png beside")
    parser.addoption("--figures", type=Path, help="store the figures in this machine's .json file")


def machine_of(config: pytest.Config) -> Machine:
    return environment.this_machine(config.getoption("--threads"), config.getoption("--isa"))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Skips the large benchmarks, and refuses another machine's file before anything is timed."""
    if path := config.getoption("--figures"):
        try:
            figure_file.open_for(path, machine_of(config))
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None
    for item in items:
        if item.get_closest_marker("large") and not config.getoption("--large"):
            item.add_marker(pytest.mark.skip(reason="needs --large"))


@pytest.fixture(autouse=True)
def same_conditions(pytestconfig: pytest.Config, heap: None) -> Iterator[None]:
    """Gives every library the same number of threads, and sets our instruction set."""
    torch.set_num_threads(pytestconfig.getoption("--threads"))
    native.set_isa(pytestconfig.getoption("--isa") or native.active_isa())
    with threadpool_limits(torch.get_num_threads()):
        yield


@pytest.fixture
def heap() -> Iterator[None]:
    """Keeps freed memory in the process, which spares eager torch most of its page faults."""
    with warm_heap():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu.needed)])
def device(request: pytest.FixtureRequest) -> str:
    return gpu.DEVICE if request.param == "cuda" else "cpu"


@pytest.fixture(scope="session")
def embeddings(pytestconfig: pytest.Config) -> dict[str, np.ndarray]:
    """Loads the --embeddings file, or skips the test if there is none."""
    if (path := pytestconfig.getoption("--embeddings")) is None:
        NOTES.append("The cases on real embeddings did not run; give --embeddings FILE.npz.")
        pytest.skip("needs --embeddings")
    with np.load(path) as arrays:
        return dict(arrays)


@pytest.fixture
def note() -> Callable[[str], None]:
    """Returns a function that prints a remark under the tables. Remarks are not stored."""
    return NOTES.append


@pytest.fixture
def data_name(pytestconfig: pytest.Config, embeddings: Any) -> str:
    """Returns the name of the `--embeddings` file, which its cases start with."""
    return str(pytestconfig.getoption("--embeddings").stem)


@pytest.fixture
def record(request: pytest.FixtureRequest) -> Callable[..., None]:
    """Returns a function that reports figures which the test measured itself.

    It takes the `group`, `name`, `seconds` and `values` of a `Case`. The case is stored at once,
    so a run that is stopped keeps what it has measured.
    """

    def record_case(
        group: str,
        name: str,
        *,
        seconds: dict[str, float | None] | None = None,
        values: dict[str, float | str] | None = None,
    ) -> None:
        case = Case(
            group=group,
            name=name,
            on_gpu="cuda" in request.node.name,
            seconds={key: time and float(f"{time:.4g}") for key, time in (seconds or {}).items()},
            values={key: np.asarray(value).item() for key, value in (values or {}).items()},
            versions=environment.loaded_versions(),
        )
        CASES.append(case)
        if path := request.config.getoption("--figures"):
            figure_file.store(path, machine_of(request.config), [case])

    return record_case


@pytest.fixture
def compare(benchmark: Any, record: Callable[..., None]) -> Callable[..., None]:
    """Returns a function that times our call and its peers in turns, and records the case."""

    def compare_calls(
        group: str,
        name: str,
        ours: Callable[[], Any],
        peers: dict[str, Callable[[], Any] | None],
        agree: Callable[[Any, Any], None],
        limit: float | None = None,
    ) -> None:
        """Times the calls, and asserts with `agree` that each peer's answer matches ours.

        A peer that is None is not installed. `limit` is the hardware's least time for the job.
        """
        installed = {peer: call for peer, call in peers.items() if call is not None}
        answers, seconds = benchmark.pedantic(take_turns, [{OURS: ours, **installed}])
        for peer in installed:
            agree(answers[OURS], answers[peer])
        benchmark.extra_info.update(seconds)
        record(
            group,
            name,
            seconds={contender: seconds.get(contender) for contender in [OURS, *peers]},
            values={"Of the limit, %": round(100 * limit / seconds[OURS])} if limit else None,
        )

    return compare_calls


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not CASES and not NOTES:
        return
    groups = table.by_group(CASES)
    tables = [f"## {title}\n\n{table.case_table(cases)}" for title, cases in groups.items()]
    text = "\n".join([f"{machine_of(config)}.\n", *tables, *(f"- {note}" for note in NOTES)])
    terminalreporter.section("figures")
    terminalreporter.write_line(text)
    if path := config.getoption("--table"):
        path.write_text(text + "\n", encoding="utf-8")
        speed_ups = {
            title: ratios
            for title, cases in groups.items()
            if (ratios := [ratio for case in cases if (ratio := case.speed_up())])
        }
        if speed_ups:
            plot.draw(speed_ups, path.with_suffix(".png"))
