"""Times the scores of logits beside eager torch and torch.compile."""

import math

import gpu
import limits
import pytest
import torch

import ucl_fast as uf

FOUR_SCORES = ["max_softmax", "energy", "max_logit", "entropy"]
SHAPES = [
    (128, 100),
    (10_000, 100),
    (1_000_000, 100),
    (50_000, 1000),
    (1_000_000, 10),
    (256, 128_000),
]


def max_softmax(z):
    return [z.softmax(1).amax(1)]


def energy(z):
    return [-z.logsumexp(1)]


def four_scores(z):
    p = z.softmax(1)
    return [p.amax(1), -z.logsumexp(1), z.amax(1), -(p * z.log_softmax(1)).sum(1)]


def four_scores_fused(z):
    """Shares one exponential among the four scores, and works in place."""
    top = z.amax(1)
    shifted = z - top[:, None]
    terms = shifted.exp()
    total = terms.sum(1)
    log_total = total.log()
    return [1 / total, -(top + log_total), top, log_total - terms.mul_(shifted).sum(1) / total]


# Each job has our call and the usual eager one.
JOBS = {
    "max softmax": (lambda z: [uf.max_softmax(z)], max_softmax),
    "energy": (lambda z: [uf.energy(z)], energy),
    "four scores": (lambda z: list(uf.score_logits(z, FOUR_SCORES).values()), four_scores),
}


def agree(ours, theirs):
    """Allows for the drift of torch's float32 sums."""
    torch.testing.assert_close(ours, theirs, rtol=2e-4, atol=2e-5)


def logits(shape, device):
    shape = gpu.rows(shape[0], 4), shape[1]
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).mul_(3).to(device)


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize(
    "shape", [*SHAPES, pytest.param((500_000, 1000), marks=pytest.mark.large)], ids=str
)
def test_scores(compare, device, shape, job):
    z, (ours, eager) = logits(shape, device), JOBS[job]
    torch.compiler.reset()
    compiled = torch.compile(four_scores_fused if eager is four_scores else eager, dynamic=False)
    compiled(z)
    peers = {"eager torch": lambda: eager(z), "torch.compile": lambda: compiled(z)}
    if eager is four_scores:
        peers["eager, fused by hand"] = lambda: four_scores_fused(z)
    case = f"{shape[0]:,} x {shape[1]:,}, {job}"
    compare("Scores", case, lambda: ours(z), peers, agree, limits.read_seconds(z))


def test_task_confidence(compare, device):
    z = logits((10_000, 100), device)
    norms = torch.linspace(1, 2, 100, device=device)
    rows = torch.arange(len(z), device=device)

    def eager():
        s = (z.double() / norms).softmax(1)
        top, winner = s.max(1)
        winning_task = s.view(-1, 10, 10)[rows, winner // 10]
        nats = torch.special.entr(winning_task / winning_task.sum(1, keepdim=True)).sum(1)
        return (top / (nats / math.log(10) + 1e-5)).float()

    compare(
        "Scores",
        "10,000 x 100, task confidence",
        lambda: uf.task_confidence(z, norms, [10] * 10),
        {"eager torch": eager},
        agree,
        limits.read_seconds(z),
    )
