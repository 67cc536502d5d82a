import copy
import functools

import pytest
import torch
from torch import nn

import ucl_fast as uf
from ucl_fast.ops.layers.batch_norm import batch_norm_fused, batch_norm_torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def everything(function, x, norm, shortcut, relu):
    x, norm = x.clone().requires_grad_(), copy.deepcopy(norm).to(x)
    shortcut = None if shortcut is None else shortcut.to(x, copy=True).requires_grad_()
    y = function(x, norm, shortcut, relu)
    inputs = [x, *norm.parameters(), *([] if shortcut is None else [shortcut])]
    grads = torch.autograd.grad(y, inputs, draw(*x.shape, seed=2).to(x))
    return [value.double() for value in (y, *grads, *norm.buffers())]


def trained_norm(channels):
    norm = nn.BatchNorm2d(channels)
    for seed, values in enumerate([norm.weight, norm.bias, norm.running_mean, norm.running_var]):
        values.data = draw(channels, seed=seed).abs() + 0.1
    return norm


@pytest.mark.parametrize(
    ("shape", "has_shortcut", "relu"),
    [
        ((3, 16, 11, 9), False, True),
        ((2, 32, 1, 2), True, True),
        ((35, 64, 8, 8), True, False),
    ],
)
def test_the_kernel_follows_torch(backend, shape, has_shortcut, relu):
    if backend.name == "torch":
        pytest.skip("torch is the reference")
    x = backend.tensor(draw(*shape) + 30)  # a mean that plain squares would feel
    norm, fused = trained_norm(shape[1]), functools.partial(batch_norm_fused, backend=backend.name)
    shortcut = draw(*shape, seed=1) if has_shortcut else None
    ours = everything(fused, x, norm, shortcut, relu)
    exact = everything(batch_norm_torch, x.double(), norm, shortcut, relu)
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("channels", [3, 24, 144])
def test_triton_takes_any_number_of_channels(triton_device, channels):
    x, norm = draw(3, channels, 5, 4).to(triton_device), trained_norm(channels)
    shortcut = draw(*x.shape, seed=1)
    ours = everything(
        functools.partial(batch_norm_fused, backend="triton"), x, norm, shortcut, True
    )
    exact = everything(batch_norm_torch, x.double(), norm, shortcut, True)
    torch.testing.assert_close(ours, exact, rtol=1e-4, atol=1e-3)


def test_triton_in_evaluation_mode_uses_and_keeps_the_running_statistics(triton_device):
    x, norm = draw(5, 64, 3, 3).to(triton_device), trained_norm(64).to(triton_device).eval()
    x[1, 2, 0, 0] = torch.nan
    with torch.no_grad():
        expected = batch_norm_torch(x, copy.deepcopy(norm), x, True)
        ours = batch_norm_fused(x, norm, x, True, "triton")
    torch.testing.assert_close(ours, expected, equal_nan=True)
    torch.testing.assert_close(
        norm.cpu().state_dict(), trained_norm(64).state_dict(), rtol=0, atol=0
    )


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_resnet32_on_cuda_is_as_close_to_float32_as_torchs_own_bfloat16(monkeypatch):
    def gradient(backend, mixed):
        monkeypatch.setenv("UCL_FAST_BACKEND", backend)
        model = uf.resnet32().to(DEVICE, memory_format=torch.channels_last)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed):
            features = model(draw(128, 3, 32, 32).to(DEVICE))
        (features * draw(128, 64, seed=1).to(DEVICE)).sum().backward()
        return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])

    exact, plain, ours = gradient("torch", False), gradient("torch", True), gradient("auto", True)
    assert not torch.equal(ours, plain) and (ours - exact).norm() < 1.1 * (plain - exact).norm()
