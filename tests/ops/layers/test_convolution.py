"""Compares ResNet-32's C++ convolution, alone and with batch norm, with torch in float64."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.dlpack import to_dlpack

import ucl_fast as uf
from ucl_fast.ops.backends import native
from ucl_fast.ops.layers.convolution import Conv3x3, convolve_and_add, convolve_and_pass_on

# These are images, height and width. The last is wider than a strip, and than a block of tiles.
SIZES = [(1, 1, 1), (3, 2, 7), (2, 13, 4), (5, 9, 18), (7, 32, 32), (2, 6, 133)]


@pytest.fixture(params=native.supported_isas())
def isa(request):
    native.set_isa(request.param)
    yield
    native.set_isa(native.supported_isas()[0])


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def forward_and_backward(module, x):
    """Returns the output, every gradient, and the buffers after the pass."""
    module, x = copy.deepcopy(module).to(x.dtype), x.clone().requires_grad_()
    y = module(x)
    grads = torch.autograd.grad(y, [x, *module.parameters()], draw(*y.shape, seed=1).to(x.dtype))
    return [y, *grads, *module.buffers()]


def assert_near(ours, exact, share):
    for mine, theirs in zip(ours, exact, strict=True):
        assert (mine - theirs).abs().max() <= share * theirs.abs().max()


@pytest.mark.parametrize("channels", [16, 32, 64])
@pytest.mark.parametrize("size", SIZES)
def test_a_convolution_and_its_gradients_follow_float64(isa, channels, size):
    conv, x = Conv3x3(channels, channels, 3, padding=1), draw(size[0], channels, *size[1:])
    ours = forward_and_backward(conv, x.contiguous(memory_format=torch.channels_last))
    assert ours[0].grad_fn.name() == "_WinogradBackward"
    torch.testing.assert_close(forward_and_backward(conv, x)[:3], ours[:3], rtol=0, atol=0)
    assert_near(ours, forward_and_backward(conv, x.double()), 1e-5)


@pytest.mark.parametrize("channels", [16, 32, 64])
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("relu", [False, True])
def test_a_shortcut_and_a_relu_in_the_same_pass_change_no_bit(isa, channels, size, relu):
    conv = Conv3x3(channels, channels, 3, padding=1)
    x, shortcut = (draw(size[0], channels, *size[1:], seed=seed) for seed in (0, 1))
    x = x.contiguous(memory_format=torch.channels_last)
    shortcut[0, 0, 0, 0] = torch.nan
    for added in (shortcut, None):
        in_steps = convolve_and_add(x, conv, added, relu)
        with torch.no_grad(), mock.patch.object(Conv3x3, "forward", side_effect=AssertionError):
            at_once = convolve_and_add(x, conv, added, relu)
        torch.testing.assert_close(at_once, in_steps, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_input_that_is_passed_on_gets_both_gradients(isa, used, is_frozen):
    conv = Conv3x3(32, 32, 3, padding=1).requires_grad_(not is_frozen)

    def gradients(dtype):
        own = copy.deepcopy(conv).to(dtype)
        x = draw(3, 32, 9, 6).to(dtype, memory_format=torch.channels_last).requires_grad_()
        outputs = convolve_and_pass_on(x, own)
        assert (outputs[1] is x) == (dtype == torch.float64)
        sum((outputs[i] * draw(*x.shape, seed=1 + i)).sum() for i in used).backward()
        return [values.grad for values in (x, *own.parameters()) if values.grad is not None]

    assert_near(gradients(torch.float32), gradients(torch.float64), 1e-5)


def test_a_nan_stays_in_its_own_image(isa):
    conv, x = Conv3x3(16, 16, 3, padding=1), draw(3, 16, 5, 6)
    clean = conv(x)
    x[1] = torch.nan
    assert conv(x)[1].isnan().all() and torch.equal(conv(x)[::2], clean[::2])


def test_threads_do_not_change_a_blocks_bits(isa, set_threads):
    block, x, results = uf.resnet32().blocks[0], draw(60, 16, 32, 31), []
    for threads in (1, 2, 5):
        set_threads(threads)
        results.append(forward_and_backward(block, x))
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}],
    ids=str,
)
def test_other_convolutions_are_torchs(options):
    ours, theirs = (kind(16, 16, 3, **{"padding": 1} | options) for kind in (Conv3x3, nn.Conv2d))
    theirs.load_state_dict(ours.state_dict())
    assert torch.equal(ours(draw(2, 16, 6, 6)), theirs(draw(2, 16, 6, 6)))


def second_derivative(block, x):
    (grad,) = torch.autograd.grad(block(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(grad.square().sum(), [x, *block.parameters()])


def batched_gradients(block, x):
    return torch.autograd.grad(block(x), x, draw(3, *x.shape).to(x), is_grads_batched=True)


USES = {
    "first derivative": forward_and_backward,
    "second derivative": second_derivative,
    "batched gradients": batched_gradients,
    "torch.func": lambda block, x: [torch.func.grad(lambda v: block.eval()(v).sum())(x)],
    "torch.compile": lambda block, x: [torch.compile(block, backend="eager", fullgraph=True)(x)],
    "torch.export": lambda block, x: [torch.export.export(block.eval(), (x,)).module()(x)],
}


@pytest.mark.parametrize("use", USES)
def test_a_block_works_as_any_module_does(use):
    ours, exact = (
        USES[use](uf.resnet32().blocks[1].to(dtype), draw(4, 16, 5, 5).to(dtype).requires_grad_())
        for dtype in (torch.float32, torch.float64)
    )
    assert_near(ours, exact, 1e-4)


def test_hooks_on_the_layers_are_called():
    model, called = uf.resnet32(), []
    layers = [model.blocks[2].conv1, model.blocks[2].norm1]
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: called.append(module))
    model(draw(2, 3, 8, 8))
    assert called == layers


def test_the_torch_backend_turns_both_kernels_off(monkeypatch):
    block, x = uf.resnet32().blocks[0], draw(2, 16, 4, 4)
    x = x.contiguous(memory_format=torch.channels_last)
    assert block(x).grad_fn.name() == "_FusedBackward"
    monkeypatch.setenv("UCL_FAST_BACKEND", "torch")
    assert block.conv1(x).grad_fn.name() == "ConvolutionBackward0"
    assert block(x).grad_fn.name() == "ReluBackward0"


@pytest.mark.parametrize(("channels", "taps", "images"), [(48, 9, 2), (16, 8, 2), (16, 9, 1)])
def test_the_extension_refuses_sizes_that_do_not_fit(channels, taps, images):
    x, y = draw(2, 4, 4, channels), draw(images, 4, 4, channels)
    with pytest.raises(ValueError, match=r"channels|wrong size"):
        filters = to_dlpack(draw(taps, channels, channels))
        native.convolve(to_dlpack(x), filters, None, None, False, to_dlpack(y), None, None, 1)
