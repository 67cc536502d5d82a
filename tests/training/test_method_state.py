"""A method's own state is saved, resumed and undone; and a head's weights are the real ones."""

import collections
import copy
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import blob_learner, blobs, same_state, snapshot
from torch.nn import functional as F

import ucl_fast as uf

pytestmark = pytest.mark.usefixtures("own_names")
NAMES = "x_train", "y_train", "x_test", "y_test"
DATA = dict(zip(NAMES, (*blobs(range(6), 20), *blobs(range(6), 5, 1)), strict=True))


class Forgetful(uf.Method):
    """Keeps a tensor from task to task and a count from step to step, and saves neither."""

    def __init__(self):
        self.anchor, self.steps = None, 0

    def loss(self, step):
        self.steps += 1
        pull = (step.head.weight[: len(self.anchor)] - self.anchor).square().sum()
        return F.cross_entropy(step.head(step.features), step.targets) + pull / self.steps

    def conclude(self, head, features, targets):
        self.anchor = 2 * head.weight.detach()


class Anchored(Forgetful):
    def state_dict(self):
        return {"anchor": self.anchor, "steps": self.steps}

    def load_state_dict(self, state):
        self.anchor, self.steps = state["anchor"], state["steps"]


def new(method):
    return uf.Learner(backbone=None, method=method, epochs=3, batch_size=16, holdout=0)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr("ucl_fast.experiment.checkpoint.write_report", lambda *_: None)

    def run(method, out, stop=None, **options):
        def progress(task, done, total):
            if (task, total - done) == stop:
                raise KeyboardInterrupt

        learner, options = new(method), {"step_size": 2, "detectors": ["energy"], **options}
        results = uf.run(learner, DATA, out=tmp_path / out, progress=progress, **options)
        return snapshot(learner), [step["loss"] for step in results["steps"]]

    return run


@pytest.mark.parametrize("interval", [0, 1000])
def test_a_run_resumes_with_the_same_bits_or_not_at_all(run, monkeypatch, interval):
    monkeypatch.setattr("ucl_fast.experiment.checkpoint.INTERVAL", interval)
    for kind in (Anchored, Forgetful):
        with pytest.raises(KeyboardInterrupt):
            run(kind(), kind.__name__, stop=(3, 1))
    resumed, alone = run(Anchored(), "Anchored"), run(Anchored(), "alone")
    assert same_state(resumed[0], alone[0]) and resumed[1] == alone[1]
    with pytest.raises(ValueError, match="Forgetful changed its attributes and saves none"):
        run(Forgetful(), "Forgetful")


def test_a_run_starts_from_another_with_its_methods_state(run, tmp_path):
    run(Anchored(), "short", tasks=2)
    assert run(Anchored(), "on", start_from=tmp_path / "short")[1] == run(Anchored(), "alone")[1]


def test_a_learner_saves_and_undoes_its_methods_state(tmp_path):
    learner = new(method := Anchored())
    learner.learn(*blobs([0, 1], 20))
    learner.learn(*blobs([2], 20))
    learner.save(tmp_path)
    steps, expected = method.steps, learner.learn(*blobs([3], 20)).losses
    learner.undo()
    assert method.steps == steps
    with pytest.raises(ZeroDivisionError):
        learner.learn(*blobs([3], 20), progress=lambda done, _: 1 / (done - 3))
    loaded = uf.Learner.load(tmp_path, method=Anchored())
    assert [each.learn(*blobs([3], 20)).losses for each in (learner, loaded)] == [expected] * 2
    for each in (learner, loaded):
        each.undo(), each.undo()
    assert loaded.learn(*blobs([4], 20)).losses == learner.learn(*blobs([4], 20)).losses
    anchor = method.anchor
    assert learner.rebuilt().classes == [0, 1, 4] and method.anchor is anchor


def test_a_learner_whose_method_saved_nothing_answers_and_does_not_train(tmp_path):
    learner, (x, _) = new(method := Forgetful()), blobs([0, 1], 5, 1)
    learner.learn(*blobs([0, 1], 20))
    learner.save(tmp_path)
    loaded = uf.Learner.load(tmp_path, method=Forgetful())
    loaded.rename(0, "a")
    loaded.save(tmp_path)
    assert loaded.predict(x).tolist() == learner.predict(x).tolist()
    for each in (loaded, uf.Learner.load(tmp_path, method=Forgetful())):
        with pytest.raises(ValueError, match="Give it state_dict and load_state_dict"):
            each.learn(*blobs([2], 20))
    assert uf.Learner.load(tmp_path, method=method).learn(*blobs([2], 20)).classes == [2]


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (collections.deque, lambda kept: kept.append(torch.ones(2))),
        (lambda: np.random.default_rng(0), lambda kept: kept.random()),
        (lambda: random.Random(0), lambda kept: kept.random()),
        (torch.Generator, lambda kept: torch.rand(1, generator=kept)),
    ],
)
def test_a_change_inside_an_attribute_is_seen(make, use):
    class Keeping(uf.Distill):
        def conclude(self, head, features, targets):
            use(self.kept)

    (method := Keeping()).kept = make()
    (learner := new(method)).learn(*blobs([0, 1], 20))
    learner.undo()
    with pytest.raises(ValueError, match="saves none"):
        learner.learn(*blobs([0, 1], 20))


def test_undo_takes_away_an_attribute_that_the_first_task_made():
    class Lazy(uf.Distill):
        def conclude(self, head, features, targets):
            self.counts = getattr(self, "counts", collections.Counter())
            self.counts["tasks"] += 1

        def state_dict(self):
            return {"counts": self.counts}

        def load_state_dict(self, state):
            self.counts = state["counts"]

    learner = new(method := Lazy())
    learner.learn(*blobs([0, 1], 20))
    learner.undo()
    learner.learn(*blobs([0, 1], 20))
    learner.learn(*blobs([2], 20))
    learner.undo()
    assert type(method.counts) is collections.Counter and method.counts["tasks"] == 1


def test_a_registered_method_is_not_shared_between_learners(tmp_path):
    @uf.register_method("counting")
    @dataclass
    class Counting(uf.Method):
        seen: list = field(default_factory=list, init=False)

        def loss(self, step):
            return self.first_loss(step.features, step.head, step.targets)

        def conclude(self, head, features, targets):
            self.seen.append({0: features.mean(0), "n": np.arange(3), "pair": (1.5, None)})
            lengths.append(len(self.seen))
            assert self.seen[0]["pair"] == (1.5, None) and self.seen[0]["n"].tolist() == [0, 1, 2]

        def state_dict(self):
            return {"seen": self.seen}

        def load_state_dict(self, state):
            self.seen = state["seen"]

    lengths = []
    new("counting").learn(*blobs([0, 1], 20))
    (learner := new("counting")).learn(*blobs([0, 1], 20))
    learner.save(tmp_path)
    uf.Learner.load(tmp_path).learn(*blobs([2], 20))
    assert lengths == [1, 1, 2] and learner.config["method"] == "counting"


def test_a_state_that_a_file_cannot_hold_is_refused():
    class WithModule(Anchored):
        def state_dict(self):
            return {"layer": torch.nn.Identity()}

    with pytest.raises(TypeError, match="holds a Identity; expected tensors"):
        new(WithModule())


def by_data(head):
    head.weight.data[-2:] *= 3


def by_assignment(head):
    head.weight.data = torch.cat([head.weight[:-2], 3 * head.weight[-2:]])


def in_place(head):
    with torch.no_grad():
        head.weight[-2:].mul_(3)


def by_operator(head):
    with torch.no_grad():
        head.weight *= torch.tensor([1] * 5 + [3] * 2)[:, None]


@pytest.mark.parametrize("scale", [by_data, by_assignment, in_place, by_operator])
@pytest.mark.parametrize("base", [uf.Distill, uf.Lucir, uf.Prototypes])
def test_a_change_to_a_heads_weight_changes_the_head(base, scale):
    learner = blob_learner(method=base(), epochs=1)
    learner.learn(*blobs([5, 6], 20))
    before = torch.cat(list(learner.head.blocks)).detach()
    scale(head := copy.deepcopy(learner.head))
    before[-2:] *= 3
    assert torch.equal(torch.cat(list(head.blocks)), before)


def test_a_heads_weight_is_saved_and_wrapped_as_any_tensor_is(tmp_path):
    learner = blob_learner(method="distill", epochs=1)
    learner.learn(*blobs([5, 6], 20))
    weight = learner.head.weight
    torch.save(weight, tmp_path / "weight.pt")
    safetensors.torch.save_model(learner.head, tmp_path / "head.safetensors")
    for same in (torch.load(tmp_path / "weight.pt"), torch.nn.Parameter(weight)):
        assert torch.equal(same, weight)


def test_the_threshold_follows_a_change_to_the_weights(tmp_path):
    learner, x = blob_learner(method="distill", epochs=3), blobs(range(7), 20, 1)[0]
    learner.learn(*blobs([5, 6], 80))
    learner.decide(x)
    learner.head.weight.data[-2:] *= 0.2
    learner.save(tmp_path)
    np.testing.assert_array_equal(learner.decide(x), uf.Learner.load(tmp_path).decide(x))


def test_conclude_can_align_the_weights():
    class Aligning(uf.Distill):
        def conclude(self, head, features, targets):
            head.weight.data /= head.weight_norms()[:, None]

    learner = blob_learner(method=Aligning(), epochs=1)
    learner.learn(*blobs([5, 6], 20))
    np.testing.assert_allclose(learner.head.weight_norms().cpu(), 1, 1e-6)


def test_the_weight_passes_its_gradient_to_the_blocks_that_train():
    head = uf.CosineHead()
    for _ in range(3):
        head.grow(torch.eye(2), torch.arange(2), torch.Generator())
    (head.weight * torch.arange(12.0).view(6, 2)).sum().backward()
    assert head.blocks[0].grad is None and head.blocks[2].grad.tolist() == [[8, 9], [10, 11]]


def test_a_reloaded_lucir_learner_keeps_the_same_classes_frozen(tmp_path):
    learner = blob_learner(method="lucir", epochs=2)
    learner.learn(*blobs([5], 40))
    learner.drop(5)
    learner.save(tmp_path)
    twins, x = (learner, uf.Learner.load(tmp_path)), blobs([7], 30)[0]
    for twin in twins:
        twin.accept(twin.discover(x), labels=[1] * 30)
    assert same_state(*map(snapshot, twins))
