"""The scripts in examples/ run, and print sensible figures."""

import re
import runpy

import pytest
import torch
from helpers import ROOT

EXAMPLES = ROOT / "examples"


@pytest.fixture
def figures(capsys):
    """Returns a function that runs a script and gives the decimal numbers that it printed."""

    def run(path):
        with torch.random.fork_rng([]):
            runpy.run_path(str(path))
        return [float(number) for number in re.findall(r"\d\.\d+", capsys.readouterr().out)]

    return run


def test_the_swapped_scorers_give_pytorch_oods_figures(figures, tmp_path):
    pytest.importorskip("pytorch_ood")
    source = (EXAMPLES / "swap_scorer.py").read_text()
    (tmp_path / "before.py").write_text(
        source.replace("ucl_fast.detectors", "pytorch_ood.detector")
    )
    ours = figures(EXAMPLES / "swap_scorer.py")
    assert ours == pytest.approx(figures(tmp_path / "before.py"), abs=1.5e-4) and min(ours) > 0.85


def test_the_guard_lets_the_known_through(figures):
    known_flagged, known_p, novel_flagged, novel_p = figures(EXAMPLES / "guard_classifier.py")
    assert known_flagged < 0.12 and novel_flagged > 0.4 and novel_p < known_p


def test_the_own_loop_learns_all_ten_digits(figures):
    accuracies = figures(EXAMPLES / "own_training_loop.py")
    assert len(accuracies) == 3 and min(accuracies) > 0.8
