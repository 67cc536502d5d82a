import logging
import random

import numpy as np
import pytest
import torch
from helpers import same_state, small_backbone, small_learner, snapshot, task
from sklearn.mixture import GaussianMixture
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer

import ucl_fast as uf
from ucl_fast.detectors import ODIN, MaxSoftmax, TaskConfidence
from ucl_fast.training.schedule import Training

METHODS = ["distill", "lucir", "refine"]


@pytest.fixture
def learner(shapes):
    learner = small_learner()
    learner.learn(*task(shapes, [0, 1, 2]))
    return learner


@pytest.mark.parametrize("method", METHODS)
def test_it_learns_unlabelled_classes_and_keeps_the_old(shapes, method):
    learner = small_learner(method=method, epochs=12)
    learner.learn(*task(shapes, [0, 1, 2, 3]))
    known, novel = (learner.novelty(task(shapes, c, "test")[0]) for c in ([0, 1, 2, 3], [4, 5]))
    assert uf.ood_metrics(known, novel).auroc > 0.75
    learned = learner.learn(task(shapes, [4, 5])[0], n_classes=2)
    assert learned.classes == [4, 5] and learner.task_sizes == [4, 2] and len(learner.memory) == 60
    assert uf.matched_accuracy(learner.predict(shapes["x_test"]), shapes["y_test"]) > 0.9


def test_users_own_ids_and_uneven_tasks(shapes):
    ids = np.array([30, 7, 12, 5, 9])
    learner = small_learner(epochs=12)
    for classes in ([0, 1, 2], [3, 4]):
        images, labels = task(shapes, classes)
        learner.learn(images, ids[labels])
    (found,) = learner.learn(task(shapes, [5])[0], n_classes=1).classes
    assert found not in ids and learner.task_sizes == [3, 2, 1]
    expected = np.append(ids, found)[shapes["y_test"]]
    assert (learner.predict(shapes["x_test"]) == expected).mean() > 0.9
    with pytest.raises(ValueError, match=r"discovered classes.*merge"):
        learner.learn(images[:2], [found, 99])
    learner.learn(shapes["x_test"][:2], [7, 99])
    assert sorted(learner.classes) == sorted([*ids, found, 99])


@pytest.mark.parametrize("method", METHODS)
def test_extra_evaluations_change_nothing(shapes, method):
    states = []
    for curious in (False, True):
        learner = small_learner(method=method, epochs=2)
        learner.learn(*task(shapes, [0, 1]))
        for classes in ([2, 3], [4, 5]):
            if curious:
                torch.rand(3)
                learner.predict(shapes["x_test"])
                learner.novelty(shapes["x_test"], detector="odin")
            learner.learn(task(shapes, classes)[0], n_classes=2)
        states.append(snapshot(learner))
    assert same_state(*states)


def test_lucir_keeps_the_bits_of_old_class_weights(shapes):
    learner = small_learner(method="lucir", weight_decay=0.01, epochs=2)
    learner.learn(*task(shapes, [0, 1]))
    before, scale = learner.head.weight.detach().clone(), learner.head.scale.item()
    learner.learn(task(shapes, [2, 3])[0], n_classes=2)
    assert torch.equal(learner.head.weight[:2], before) and learner.head.scale.item() != scale


def test_lucir_starts_new_classes_at_their_mean_direction():
    head, generator = uf.Lucir().make_head(), torch.Generator()
    head.grow(torch.ones(2, 2), torch.tensor([0, 1]), generator)
    head.blocks[0].data = torch.tensor([[1.0, 0], [0, 3]])
    head.grow(torch.tensor([[9.0, 0], [0, 1], [0, -4]]), torch.tensor([0, 0, 1]), generator)
    torch.testing.assert_close(head.weight[2:], torch.tensor([[2**0.5, 2**0.5], [0, -2]]))


def test_a_method_of_ones_own_gets_a_frozen_teacher(shapes):
    seen = []

    class Watching(uf.Distill):
        def loss(self, step):
            seen.append((step.teacher_head.training, step.teacher_features.clone()))
            assert step.head.training and not step.teacher_features.requires_grad
            return super().loss(step)

    learner = small_learner(method=Watching(), augment=False, memory=0, epochs=2)
    learner.learn(*task(shapes, [0, 1]))
    image = task(shapes, [2])[0][:1]
    expected = learner.encoder(torch.from_numpy(image).permute(0, 3, 1, 2).to(learner.device) / 255)
    learner.learn(image, n_classes=1)
    assert len(seen) == 2
    for training, features in seen:
        assert not training
        torch.testing.assert_close(features, expected)


@pytest.mark.parametrize(
    "clusterer",
    [
        "cosine",
        GaussianMixture(covariance_type="diag"),
        make_pipeline(Normalizer(), uf.KMeans(n_init=5)),
        lambda f, k: uf.kmeans(f, k).labels * 5,
    ],
)
def test_other_clusterers(shapes, clusterer):
    learner = small_learner(clusterer=clusterer, epochs=2)
    learner.learn(*task(shapes, [0, 1, 2]))
    images, truth = task(shapes, [3, 4, 5])
    assert uf.matched_accuracy(learner.learn(images, n_classes=3).labels, truth) > 0.9


def test_image_forms_agree(learner, shapes):
    images = shapes["x_test"]
    floats = torch.from_numpy(images).permute(0, 3, 1, 2) / 255
    assert isinstance(learner.predict(images), np.ndarray)
    assert learner.predict(floats).tolist() == learner.predict(images).tolist()
    np.testing.assert_allclose(
        learner.novelty(floats), learner.novelty(images[::-1])[::-1], rtol=1e-4
    )
    assert (
        learner.predict(images[:0]).shape
        == learner.novelty(images[:0], detector="odin").shape
        == (0,)
    )
    learner.learn(floats[shapes["y_test"] == 3], n_classes=1)
    learner.learn(images[shapes["y_test"] == 4], n_classes=1)
    assert learner.memory.images.dtype == torch.float32 and learner.memory.images.max() <= 1


def test_resnet32_on_grey_images_with_a_last_batch_of_one(shapes):
    learner = uf.Learner(epochs=1, batch_size=8, method="lucir")
    grey = shapes["x_train"][..., 0]
    with torch.inference_mode():
        learner.learn(grey[:9], np.arange(9) % 2)
    assert np.isfinite(learner.learn(grey[9:10], n_classes=1).losses).all()
    assert learner.task_sizes == [2, 1]


def test_detectors_by_name_and_by_object(learner, shapes):
    model, images = learner.model, shapes["x_test"]
    learner.learn(task(shapes, [3, 4])[0], n_classes=2)
    assert learner.model is model
    x = torch.from_numpy(images).permute(0, 3, 1, 2).to(learner.device) / 255
    for name, detector in [
        ("max_softmax", MaxSoftmax(model)),
        ("task_confidence", TaskConfidence(model)),
        ("odin", ODIN(model, eps=0.001)),
    ]:
        expected = detector(x).numpy(force=True)
        for given in (name, detector, detector.predict):
            np.testing.assert_allclose(learner.novelty(images, detector=given), expected, rtol=1e-3)


def test_global_state_and_inputs_are_left_alone(shapes):
    def state():
        numpy_state = np.random.get_state()[1].tolist()  # noqa: NPY002
        settings = torch.get_num_threads(), list(logging.root.handlers)
        return torch.get_rng_state().tolist(), numpy_state, random.getstate(), settings

    backbone, (images, labels) = small_backbone(), task(shapes, [0, 1])
    weights, pixels, before = backbone[0].weight.clone(), images.copy(), state()
    learner = small_learner(backbone=backbone, epochs=1)
    learner.learn(images, labels)
    learner.learn(images[:, ::-1], n_classes=2)
    uf.resnet32()
    assert (
        state() == before and torch.equal(backbone[0].weight, weights) and (images == pixels).all()
    )


def test_a_failure_leaves_the_learner_as_it_was(learner, shapes):
    def interrupt(done, total):
        if done == 3:
            raise KeyboardInterrupt

    before = snapshot(learner)
    with pytest.raises(KeyboardInterrupt):
        learner.learn(task(shapes, [3, 4])[0], n_classes=2, progress=interrupt)
    assert same_state(snapshot(learner), before) and learner.classes == [0, 1, 2]


def test_a_loss_that_turns_nan_names_its_place(shapes):
    with pytest.raises(FloatingPointError, match="task 1, epoch 1"):
        small_learner(lr=1e30).learn(*task(shapes, [0, 1, 2]))


@pytest.mark.parametrize("option", ["mixed_precision", "cuda_graph"])
@pytest.mark.parametrize("method", METHODS)
def test_faster_paths_follow_the_plain_one(shapes, method, option):
    if option == "cuda_graph" and not torch.cuda.is_available():
        with pytest.raises(ValueError, match="cuda_graph is on, and device is cpu"):
            small_learner(cuda_graph=True)
        pytest.skip("needs a GPU")
    losses = []
    for on in (False, True):
        learner = small_learner(backbone=small_backbone()[:4], method=method, **{option: on})
        tasks = [learner.learn(*task(shapes, classes)) for classes in ([0, 1, 2], [3, 4])]
        losses.append([learned.losses for learned in tasks])
    np.testing.assert_allclose(*losses, rtol=0.1, atol=0.02)
    assert option == "cuda_graph" or losses[0] != losses[1]


@pytest.mark.parametrize("method", METHODS)
def test_a_step_reads_nothing_back_from_the_device(shapes, method):
    """The profiler, unlike a dispatch mode, leaves the fused kernels on."""
    on_gpu = torch.cuda.is_available()
    learner = uf.Learner(method=method, epochs=1, batch_size=8, memory=4, mixed_precision=on_gpu)
    learner.learn(*(part[:8] for part in task(shapes, [0, 1])))
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])

    def watch(done, total):
        {1: profiler.start, total: profiler.stop}.get(done, lambda: None)()

    learner.learn(*task(shapes, [2]), progress=watch)
    between = {event.name.removeprefix("aten::") for event in profiler.events()}
    assert "_FusedBackward" in between and (on_gpu or "_WinogradBackward" in between)
    assert not between & {"_local_scalar_dense", "nonzero", "masked_select", "_unique2"}


def test_the_papers_schedule_drops_at_each_quarter():
    rates = [Training(120, 120, 128, 0.1, 0.9, 5e-4, "step").rate(i, 120) for i in range(120)]
    assert rates == pytest.approx(np.repeat([0.1, 0.01, 0.001, 0.0001], 30))


@pytest.mark.parametrize("steps", [1, 2, 7, 20, 385])
def test_one_cycle_is_torchs(steps):
    optimiser = torch.optim.SGD([torch.zeros(1)])
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, steps, pct_start=0.15)
    for step in range(steps):
        ours = Training(1, 1, 128, 0.1, 0.9, 5e-4, "one_cycle").rate(step, steps)
        assert ours == pytest.approx(theirs.get_last_lr()[0], rel=1e-9)
        optimiser.step()
        theirs.step()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda learner, x: learner.predict(x.astype(np.float32)), "float32 of shape"),
        (lambda learner, x: learner.predict(x.transpose(0, 3, 1, 2) * 1.0), r"floats in \[0, 1\]"),
        (lambda learner, x: learner.predict(x.transpose(0, 3, 1, 2)), "1 to 4 channels"),
        (lambda learner, x: learner.predict(x.astype(int)), "int64 of shape"),
        (lambda learner, x: learner.predict(x[:, :4]), r"expected \(3, 8, 8\)"),
        (lambda learner, x: learner.learn(x), "either labels or n_classes"),
        (lambda learner, x: learner.learn(x[:0], n_classes=1), "images is empty"),
        (lambda learner, x: learner.learn(x[:2], n_classes=3), "at most the 2 images"),
        (lambda learner, x: learner.learn(x[:2], [-1, 8]), "ids of 0 or more"),
        (lambda learner, x: learner.learn(x, n_classes=58), "the memory holds 60"),
        (lambda learner, x: learner.novelty(x, detector="msp"), "max_softmax"),
        (lambda _, x: small_learner().learn(x, n_classes=2), "first task needs labels"),
        (lambda _, x: small_learner().predict(x), "learned nothing yet"),
        (lambda _, x: small_learner(method="ewc"), "distill, finetune"),
        (lambda _, x: small_learner(device="cuda:99"), "device is 'cuda:99'"),
        (lambda _, x: small_learner(epochs=0), "epochs is 0"),
    ],
)
def test_bad_input(learner, shapes, call, message):
    with pytest.raises(ValueError, match=message):
        call(learner, shapes["x_test"])


def test_a_callers_autocast_does_not_reach_training(shapes):
    plain = small_learner(epochs=2, device="cpu").learn(*task(shapes, [0, 1])).losses
    with torch.autocast("cpu", torch.bfloat16):
        assert small_learner(epochs=2, device="cpu").learn(*task(shapes, [0, 1])).losses == plain


def test_the_model_refuses_bytes_and_tokens(learner, shapes):
    with pytest.raises(TypeError, match="expects floats"):
        MaxSoftmax(learner.model)(shapes["x_test"])
    with pytest.raises(ValueError, match="backbone returned"):
        small_learner(backbone=torch.nn.Flatten(2)).learn(*task(shapes, [0, 1]))
