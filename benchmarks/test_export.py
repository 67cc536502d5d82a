"""Times one image through the exported ONNX file, beside `decide` and the .pt2 program."""

import numpy as np
import onnxruntime
import pytest
import torch

import ucl_fast as uf

CASES = {
    "embeddings": ("384 values, 100 classes", {"backbone": None}),
    "resnet32": ("ResNet-32, 32 x 32", {"epochs": 1}),
    "dinov2": (
        "DINOv2 at 112 pixels, from 160 x 120",
        {"backbone": "dinov2-small", "image_size": 112},
    ),
}


def make_inputs(kind, labels, rng):
    """Returns a noisy embedding or image of its class for each label."""
    if kind == "embeddings":
        centres = rng.normal(size=(100, 384))
        return (centres[labels] + rng.normal(size=(len(labels), 384))).astype(np.float32)
    height, width = (32, 32) if kind == "resnet32" else (120, 160)
    patterns = rng.integers(40, 216, (4, 4, 4, 3)).repeat(height // 4, 1).repeat(width // 4, 2)
    noise = rng.integers(-40, 40, (len(labels), height, width, 3))
    return (patterns[labels] + noise).astype(np.uint8)


def agree(ours, theirs):
    labels, scores, is_novel = (np.asarray(field) for field in theirs)
    assert np.array_equal(ours[0], labels) and np.array_equal(ours[2], is_novel)
    np.testing.assert_allclose(ours[1], scores, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", CASES)
def test_one_image(compare, kind, tmp_path):
    case, settings = CASES[kind]
    labels = np.arange(6001) % 100 if kind == "embeddings" else np.arange(81) % 4
    x = make_inputs(kind, labels, np.random.default_rng(0))
    learner = uf.Learner(**settings, holdout=0.3, device="cpu")
    learner.learn(x[1:], labels[1:])
    for suffix in ("onnx", "pt2"):
        uf.export(learner, tmp_path / f"model.{suffix}")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx", options)
    program = torch.export.load(tmp_path / "model.pt2").module()
    one = x[:1]  # The learner has not seen this input, so it has no cached features for it.

    @torch.no_grad()
    def in_torch():
        return program(torch.from_numpy(one)).values()

    compare(
        "One image in ONNX Runtime",
        case,
        lambda: session.run(None, {"inputs": one}),
        {"decide": lambda: learner.decide(one), "the .pt2 file": in_torch},
        agree,
    )
