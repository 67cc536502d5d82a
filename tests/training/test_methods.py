"""The hooks of a method."""

import pytest
import safetensors.torch
import torch
from helpers import small_learner, task
from torch.nn import functional as F

import ucl_fast as uf


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("views", "draw_views"),
        ("final_relu", "make_resnet"),
        ("wide", "make_resnet"),
        ("later_lr", "make_optimiser"),
    ],
)
def test_a_name_that_training_would_ignore_is_refused(name, hook):
    with pytest.raises(TypeError, match=f"defines {name}, .* override {hook}"):
        type("Mine", (uf.Lucir,), {name: 1})
    reading_it = type("Mine", (uf.Lucir,), {name: 1, hook: lambda self, *_: getattr(self, name)})
    assert getattr(reading_it(), hook)() == 1


class Recording(uf.Method):
    """Stores each exemplar's id and its task's number as fields, and notes what the hooks see."""

    def __init__(self):
        self.steps, self.stages = [], []

    def state_dict(self):
        return {}

    def exemplar_fields(self, network, exemplars):
        n_tasks = len(network.head.task_sizes)
        return {"id": exemplars.ids, "ones": torch.ones(len(exemplars), n_tasks)}

    def hold_back(self, rows, generator):
        return torch.arange(len(rows)) < 2

    def loss(self, step):
        self.steps.append(step)
        return F.cross_entropy(step.head(step.features), step.targets)

    def second_stage(self, network, trained, held_back):
        self.stages.append((trained, held_back))

    def seen(self, name):
        return torch.cat([step.fields.get(name, getattr(step, name, None)) for step in self.steps])


@pytest.fixture
def recorded(shapes):
    """A learner after three tasks, and a method that has noted the last one's steps."""
    learner = small_learner(method=(method := Recording()), epochs=2)
    for classes in ([0, 1], [2, 3], [4]):
        method.steps.clear()
        learner.learn(*task(shapes, classes))
    return learner, method


def test_a_step_knows_its_rows_and_its_epoch(recorded):
    learner, method = recorded
    labels = learner.records().set_index("row").label[method.seen("ids").numpy()]
    assert labels.tolist() == method.seen("targets").tolist()
    assert method.seen("is_exemplar").tolist() == (labels < 4).tolist()
    assert [step.epoch for step in method.steps] == [1] * 6 + [2] * 6


def test_held_back_rows_reach_only_the_second_stage(recorded):
    _, method = recorded
    trained, held_back = method.stages[-1]
    assert {*method.seen("ids").tolist()} == {*trained.ids.tolist()}
    assert len(held_back) == 2 and not torch.isin(held_back.ids, trained.ids).any()


def test_fields_stay_with_their_exemplars_and_are_padded(recorded):
    _, method = recorded
    assert torch.equal(method.seen("id"), method.seen("ids") * method.seen("is_exemplar"))
    by_class = torch.tensor([[1.0, 0], [1, 0], [1, 1], [1, 1], [0, 0]])
    assert torch.equal(method.seen("ones"), by_class[method.seen("targets")])


def test_fields_are_computed_anew_once_a_logit_is_gone(recorded, shapes):
    learner, method = recorded
    learner.drop(1)
    method.steps.clear()
    learner.learn(*task(shapes, [5]))
    assert (method.seen("ones")[method.seen("is_exemplar")] == 1).all()


def test_a_removed_exemplars_fields_leave_the_disk(recorded, tmp_path):
    learner, _ = recorded
    gone = int(learner.records().row[0])

    def stored_ids():
        learner.save(tmp_path)
        parts = map(safetensors.torch.load_file, tmp_path.glob("parts/*"))
        return {n for part in parts if "values.id" in part for n in part["values.id"].tolist()}

    assert gone in stored_ids()
    learner.remove([gone])
    learner.clear_history()
    assert gone not in stored_ids() and stored_ids()


@pytest.mark.parametrize(
    ("hook", "result", "message"),
    [
        ("hold_back", lambda rows: rows.targets, "expected a boolean for each of the 48 rows"),
        ("hold_back", lambda rows: rows.targets >= 0, "leaves none to train on"),
        ("exemplar_fields", lambda _: {"x": torch.ones(1)}, "a row for each of the 48 exemplars"),
    ],
)
def test_a_hooks_wrong_result_is_refused(shapes, hook, result, message):
    kind = type("Wrong", (uf.Distill,), {hook: lambda _, first, second: result(first)})
    learner = small_learner(method=kind(), epochs=1)
    with pytest.raises(ValueError, match=message):
        for classes in ([0, 1], [2, 3]):
            learner.learn(*task(shapes, classes))


class Backwards(uf.Distill):
    """Predicts the class whose exemplars are furthest, which the head would never choose."""

    def make_predictor(self, features, targets, n_classes):
        means = torch.stack([features[targets == c].mean(0) for c in range(n_classes)])
        return lambda rows: (rows[:, None] - means).square().sum(2)


def test_a_methods_own_rule_predicts_everywhere(shapes, tmp_path):
    learner = small_learner(method=Backwards(), holdout=0.5, detector="knn")
    learner.learn(*task(shapes, [0, 1]))
    images, truth = task(shapes, [0, 1], "test")
    explained = learner.explain(images)
    assert learner.predict(images).tolist() == explained.labels.tolist() == (1 - truth).tolist()
    assert explained.runners_up.tolist() == truth.tolist()
    assert learner.evaluate(images, truth).accuracy == 0
    assert uf.export(learner, tmp_path / "model.pt2", inputs=images).n_checked >= len(images)
