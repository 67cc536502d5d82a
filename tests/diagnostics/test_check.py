"""Runs `ucl-fast check` on this machine, with working kernels and with broken ones."""

import pytest

from ucl_fast.cli import main
from ucl_fast.ops.backends import native


def results(capsys):
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if "| cpu" in line]
    return {row[1].strip(): row[-2].strip() for row in rows}


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr("ucl_fast.diagnostics.check._SECONDS", 0)


def test_check_passes_and_calls_every_kernel(capsys, monkeypatch):
    called = set()
    kernels = {name for name in dir(native) if "threads" in str(getattr(native, name).__doc__)}
    for name in kernels:
        real = getattr(native, name)
        monkeypatch.setattr(native, name, lambda *a, f=real, n=name: called.add(n) or f(*a))
    assert main(["check"]) == 0
    assert set(results(capsys).values()) == {"ok"} and kernels == called


def test_check_catches_a_wrong_kernel_and_a_failing_one(capsys, monkeypatch):
    real = native.everyday_scores
    monkeypatch.setattr(native, "everyday_scores", lambda z, kinds, t, n: real(z, kinds, 1.0001, n))
    monkeypatch.setattr(native, "herd", lambda *_: 1 / 0)
    assert main(["check", "--device", "cpu"]) == 1
    assert {name: word for name, word in results(capsys).items() if word != "ok"} == {
        "scores, 10,000 x 100": "WRONG",
        "scores, 8 x 128,000": "WRONG",
        "herding": "FAILED",
    }
