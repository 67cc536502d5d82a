"""Times our call beside its peers, checks that the answers agree, and prints the ratios."""

import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gpu
import numpy as np
import pytest
import table
import torch
from threadpoolctl import threadpool_limits
from timing import take_turns

from ucl_fast.ops.backends import native
from ucl_fast.training.allocator import warm_heap

ROWS: list[table.Row] = []
NOTES: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--large", action="store_true", help="add the large shapes")
    parser.addoption("--threads", type=int, default=2, help="for us and for every peer")
    parser.addoption("--isa", choices=native.supported_isas(), help="force an instruction set")
    parser.addoption("--embeddings", type=Path, help="an .npz of real x_train, y_train, x_test")
    parser.addoption("--rows", type=Path, nargs="+", default=[], help=".npy files of embeddings")
    parser.addoption("--images", type=Path, help="an .npz of CIFAR-100, to train a ResNet-32 on")
    parser.addoption("--table", type=Path, help="write the table here, and a .png beside it")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if item.get_closest_marker("large") and not config.getoption("--large"):
            item.add_marker(pytest.mark.skip(reason="needs --large"))


@pytest.fixture(autouse=True)
def level_ground(pytestconfig: pytest.Config, heap: None) -> Iterator[None]:
    """The same threads for all."""
    torch.set_num_threads(pytestconfig.getoption("--threads"))
    native.set_isa(pytestconfig.getoption("--isa") or native.active_isa())
    with threadpool_limits(torch.get_num_threads()):
        yield


@pytest.fixture
def heap() -> Iterator[None]:
    """Spares eager torch most of the page faults of its temporaries."""
    with warm_heap():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu.needed)])
def device(request: pytest.FixtureRequest) -> str:
    return gpu.DEVICE if request.param == "cuda" else "cpu"


@pytest.fixture(scope="session")
def embeddings(pytestconfig: pytest.Config) -> dict[str, np.ndarray]:
    if (path := pytestconfig.getoption("--embeddings")) is None:
        NOTES.append("Real embeddings: MISSING; give --embeddings FILE.npz.")
        pytest.skip("needs --embeddings")
    with np.load(path) as arrays:
        return dict(arrays)


@pytest.fixture
def note() -> Callable[[str], None]:
    """Adds a line under the table."""
    return NOTES.append


def add_row(
    group: str, case: str, ours: float, peers: dict[str, float | None], limit: float | None = None
) -> None:
    present = {name: seconds for name, seconds in peers.items() if seconds is not None}
    ROWS.append(table.Row(group, case, ours, present, [*peers.keys() - present.keys()], limit))


@pytest.fixture
def record() -> Callable[..., None]:
    """Adds a row from seconds that the test measured itself."""
    return add_row


@pytest.fixture
def compare(benchmark: Any) -> Callable[..., None]:
    def run(
        group: str,
        case: str,
        ours: Callable[[], Any],
        peers: dict[str, Callable[[], Any] | None],
        agree: Callable[[Any, Any], None],
        limit: float | None = None,
    ) -> None:
        """A peer that is None is not installed. `limit` is the least time for the job."""
        present = {name: peer for name, peer in peers.items() if peer is not None}
        answers, seconds = benchmark.pedantic(take_turns, [{"ours": ours, **present}])
        for name in present:
            agree(answers["ours"], answers[name])
        benchmark.extra_info.update(seconds)
        add_row(group, case, seconds["ours"], {name: seconds.get(name) for name in peers}, limit)

    return run


def _hardware() -> str:
    if gpu.IS_REHEARSAL:
        return "A rehearsal on the PTX executor, whose times mean nothing"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    card = [torch.cuda.get_device_name()] if torch.cuda.is_initialized() else []
    processor = f"{names[0] if names else platform.machine()}, {native.active_isa()}"
    return ", ".join(
        [*card, processor, f"{torch.get_num_threads()} threads, torch {torch.__version__}"]
    )


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if not ROWS and not NOTES:
        return
    text = "\n".join([f"{_hardware()}.\n", table.markdown(ROWS), *(f"- {n}" for n in NOTES)])
    terminalreporter.section("ratios")
    terminalreporter.write_line(text)
    if path := config.getoption("--table"):
        path.write_text(text + "\n", encoding="utf-8")
        if ROWS:
            table.plot(ROWS, _hardware(), path.with_suffix(".png"))
