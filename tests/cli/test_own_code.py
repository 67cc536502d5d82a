"""The command line reaches a user's own code as FILE.py:NAME."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import blobs

import ucl_fast as uf
from ucl_fast.cli import main, options, own_code
from ucl_fast.experiment import checkpoint
from ucl_fast.training.methods import METHODS

MINE = """
from dataclasses import dataclass
from pathlib import Path

from torch import nn
from torch.nn import functional as F

import ucl_fast as uf

Path("was_run").touch()

def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU())

class Plain(uf.Method):
    def loss(self, step):
        return F.cross_entropy(step.head(step.features), step.targets)

@uf.register_method("listed")
@dataclass
class Listed(Plain):
    weight: float = 1.0

class Broken(uf.Method):
    def loss(self, step):
        return step.feature

class Margin(uf.detectors.LogitsDetector):
    def score_rows(self, logits):
        return -logits.amax(1)

def near():
    return uf.detectors.KNN(None, k=2)

def wide(width):
    return nn.Linear(192, width)

number = 3
"""
RUN = "run --data shapes.npz --step-size 2 --epochs 1 --out out --backbone mine.py:net"


@pytest.fixture(autouse=True)
def folder(shapes, tmp_path, monkeypatch, own_names):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoint, "write_report", lambda *_: None)
    np.savez("shapes.npz", **shapes)
    Path("mine.py").write_text(MINE)


@pytest.fixture
def command(capsys):
    def call(line, status=0):
        got, printed = main(shlex.split(line)), capsys.readouterr()
        assert got == status, printed.err
        return printed.out + printed.err

    return call


def test_the_help_lists_every_method():
    assert set(re.split(", | or ", options.METHODS)) == {
        name for name, method in METHODS.items() if type(method).__module__.startswith("ucl_fast.")
    }


def test_each_backbone_is_new_and_its_weights_follow_the_seed():
    before = torch.get_rng_state()
    a, b, c = (own_code.load_backbone("mine.py:net", seed=seed)[1].weight for seed in (1, 1, 2))
    assert a is not b and torch.equal(a, b) and not torch.equal(a, c)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("method", ["Plain", "Listed"])
def test_a_run_with_your_own_parts_is_repeated_and_evaluated(command, method):
    own = f"--method mine.py:{method} --detector mine.py:Margin --detector mine.py:near"
    printed = command(f"{RUN} {own} --class-order 5,4,3,2,1,0")
    assert re.search(r"Task 3: step \d+ of \d+, loss [\d.]+ in epoch 1", printed)
    results = json.loads(Path("out/results.json").read_text())
    assert results["config"]["classes"][0] == ["5", "4"]
    assert "Task 1" not in command(f"{RUN} {own} --class-order '5, 4, 3, 2, 1, 0'")
    evaluate = f"evaluate out --data shapes.npz {own}"
    assert "--backbone FILE.py:NAME" in command(evaluate, 1)
    printed = command(f"{evaluate} --backbone mine.py:net")
    for name in ("Margin", "near"):
        assert re.search(rf"{name} +{results['average']['ood'][name]['auroc']:.3f}", printed)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--method mine.py", "expected mine.py:NAME"),
        ("--method other.py:Plain", "other.py is not a file"),
        ("--method mine.py:net", "net() returned a Sequential; expected a Method"),
        ("--backbone mine.py:wide", "mine.py:wide needs arguments"),
        ("--detector mine.py:number", "expected a detector"),
        ("--backbone resnet33", "backbone is 'resnet33'"),
        ("--class-order 0,1,2,3,4,5 --order-seed 1", "expected only one"),
        ("--class-order 0,1,2,3,4,cat", "has 'cat', which is no class"),
    ],
)
def test_a_wrong_reference_gets_one_line(command, option, message):
    (line,) = command(f"{RUN} {option}", 1).splitlines()
    assert message in line and not Path("out").exists()


def test_an_error_in_the_file_shows_its_line(command):
    printed = command(f"{RUN} --method mine.py:Broken", 1)
    line = MINE.splitlines().index("        return step.feature") + 1
    assert f'mine.py", line {line}, in loss' in printed and "trainer.py" not in printed
    Path("mine.py").write_text("import torch\ndef net(:")
    assert 'mine.py", line 2' in command(RUN, 1)


def test_later_commands_are_handed_a_learners_own_detector_again(command):
    for name, classes in (("known", range(4)), ("new", range(4, 5))):
        np.savez(name, **dict(zip("xy", blobs(classes, 100), strict=True)))
    command("learn model known.npz --detector mine.py:near")
    Path("was_run").unlink()
    later = ["predict model new.npz", "discover model new.npz", "regroup model --fineness 1"]
    later += [
        "accept model",
        "evaluate model known.npz",
        "classes model",
        "history model",
        "undo model",
    ]
    for line in [*later, "review model", "rebuild model other", "learn model known.npz"]:
        assert command(line, 1).endswith("add --detector mine.py:near\n")
    assert not Path("was_run").exists()
    printed = [command(f"{line} --detector mine.py:near") for line in later]
    assert "To learn them: ucl-fast accept model --detector mine.py:near" in printed[1]
    learner = uf.Workspace("model", detector=uf.detectors.KNN(None, k=2)).load()
    assert learner.config["detector"] == "KNN"
    refusal = command("classes model --name 0=ant --detector mine.py:Margin", 1)
    assert "detector is your own Margin; expected your own KNN" in refusal

    command("rebuild model plain --detector knn")
    command("predict plain new.npz")
    assert "expected knn" in command("learn plain new.npz --detector energy", 1)
    command("rebuild plain margin --detector mine.py:Margin")
    assert command("history margin", 1).endswith("--detector mine.py:Margin\n")
    Path("mine.py").unlink()
    assert "FILE.py:NAME, where NAME is or makes a Margin" in command("history margin", 1)
