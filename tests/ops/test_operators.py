"""Tests the operations inside torch.compile and torch.export."""

import pytest
import torch
from helpers import Classifier, make_detector, tensors
from torch import nn
from torch.autograd import forward_ad

import ucl_fast as uf
import ucl_fast.detectors  # which registers the detectors' operators


def rows(*shape, grad=False):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))
    return values.requires_grad_(grad)


CALLS = {
    "scores": lambda: (rows(5, 7, grad=True), [0, 1, 2, 3, 4], [1.0, 2.0, 3.0], torch.float32),
    "task_confidence": lambda: (
        rows(5, 7, grad=True),
        rows(7).abs().double(),
        [3, 7],
        torch.float32,
    ),
    "generalised_entropy": lambda: (rows(5, 7, grad=True), 0.1, 3, torch.float32),
    "assign": lambda: (rows(2, 9, 4), rows(2, 3, 4)),
    "neighbours": lambda: (rows(9, 4), rows(6, 4), 2, True, True),
    "kth_distance": lambda: (rows(9, 4), rows(6, 4), 2),
}


@pytest.mark.parametrize("chosen", ["native", "torch"])
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(name, chosen):
    outcome = torch.library.opcheck(getattr(torch.ops.ucl_fast, name), (*CALLS[name](), chosen))
    assert set(outcome.values()) == {"SUCCESS"}


class Scored(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.centroids = nn.Parameter(rows(4, 7)), nn.Buffer(rows(3, 4))

    def forward(self, x):
        z = x @ self.weight
        scores = uf.score_logits(z, ["entropy", "argmax"], temperature={"entropy": 2})
        confidence = uf.task_confidence(z, None, [3, 4])
        return (
            uf.energy(z),
            uf.max_softmax(z),
            confidence,
            *scores.values(),
            *uf.assign(x, self.centroids),
        )


def test_compile_in_one_graph_with_gradients():
    model = Scored()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for x in (rows(5, 4), rows(9, 4)):
        got, expected = compiled(x), model(x)
        torch.testing.assert_close(got, expected)
        gradients = [
            torch.autograd.grad(sum(out[:4]).sum(), model.weight) for out in (got, expected)
        ]
        torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_any_number_of_rows(strict):
    model = Scored()
    shapes = {"x": {0: torch.export.Dim("n")}}
    program = torch.export.export(model, (rows(5, 4),), dynamic_shapes=shapes, strict=strict)
    assert {"ucl_fast.scores.default", "ucl_fast.assign.default"} <= {
        str(n.target) for n in program.graph.nodes
    }
    torch.testing.assert_close(program.module()(rows(11, 4)), model(rows(11, 4)))


@pytest.mark.parametrize("name", ["EnergyBased", "GEN", "KNN", "RMD", "NearestMean"])
def test_a_calibrated_detector_compiles(shapes, name):
    x, _ = tensors(shapes, "test")
    guard = uf.calibrate(make_detector(name, Classifier().eval(), shapes), x)
    torch.compiler.reset()
    torch.testing.assert_close(
        torch.compile(guard, fullgraph=True, backend="aot_eager")(x), guard(x)
    )


def test_energy_trains_a_model():
    logits = nn.Parameter(torch.zeros(3, 4))
    optimiser = torch.optim.SGD([logits], lr=1)
    for _ in range(40):
        optimiser.zero_grad()
        (uf.energy(logits) + 5).square().sum().backward()
        optimiser.step()
    torch.testing.assert_close(uf.energy(logits), torch.full((3,), -5.0))


@pytest.mark.parametrize(
    "score", [uf.energy, lambda z: uf.task_confidence(z, None, [1, 6]), uf.detectors.GEN.score]
)
def test_torch_func_and_forward_mode(score):
    z, direction = rows(5, 7, grad=True), rows(7, 5).T
    (expected,) = torch.autograd.grad(score(z).sum(), z)
    z = z.detach()
    torch.testing.assert_close(torch.func.grad(lambda v: score(v).sum())(z), expected)
    torch.testing.assert_close(torch.vmap(score)(z[None])[0], score(z))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(score(forward_ad.make_dual(z, direction))).tangent
    torch.testing.assert_close(tangent, (expected * direction).sum(1))
