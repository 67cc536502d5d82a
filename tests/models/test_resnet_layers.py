"""`uf.resnet32()` in a user's own code behaves as plain torch layers do."""

import pytest
import torch

import ucl_fast as uf

X = torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("training", [False, True])
def test_it_can_be_scripted(training):
    model = uf.resnet32().train(training)
    torch.testing.assert_close(torch.jit.script(model)(X), model(X), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", ["full_backward_hook", "full_backward_pre_hook", "forward_hook"])
def test_hooks_on_a_batch_norm(kind):
    model, seen = uf.resnet32(), []
    getattr(model.blocks[1].norm2, f"register_{kind}")(lambda *given: seen.append(given[-1][0]))
    model(X).square().sum().backward()
    assert len(seen) == 1 and seen[0].min() < 0  # the ReLU has not overwritten it


@pytest.mark.parametrize("name", ["norm", "blocks.0", "blocks.5", "blocks.6.conv2", "blocks"])
@pytest.mark.parametrize("training", [False, True])
def test_outputs_keep_torchs_layout(name, training):
    model, seen = uf.resnet32().train(training), []
    layer = model.get_submodule(name)
    layer.register_forward_hook(lambda _, __, y: seen.append(y.view(len(y), -1)))
    model(X)
    assert len(seen) == 1
