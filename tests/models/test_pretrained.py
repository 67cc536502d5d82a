"""Pretrained backbones, with made-up weights in place of a download."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import task
from PIL import Image

import ucl_fast as uf
from ucl_fast.data.open import open_source
from ucl_fast.models import pretrained

timm = pytest.importorskip("timm")


def test_torchvision_weights_come_from_their_url_once(shapes, tmp_path, monkeypatch):
    from torchvision import models

    theirs = models.shufflenet_v2_x0_5().eval()
    for module in theirs.modules():  # a network this deep forgets its input without these
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    torch.save(theirs.state_dict(), tmp_path / "weights.pth")
    weights = models.ShuffleNet_V2_X0_5_Weights.DEFAULT
    monkeypatch.setattr(weights.value, "url", (tmp_path / "weights.pth").as_uri())
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    images, labels = (part[:4] for part in task(shapes, [0, 1]))
    learner = uf.Learner(backbone="torchvision:shufflenet_v2_x0_5", device="cpu")
    learner.learn(images, labels)
    theirs.fc = torch.nn.Identity()
    expected = theirs(weights.transforms()(torch.from_numpy(images).permute(0, 3, 1, 2)))
    found = learner._state.knowledge.features
    assert torch.dist(found, expected) < 0.01 * expected.norm()

    learner.save(tmp_path / "saved")
    (tmp_path / "weights.pth").unlink()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "empty"))
    loaded = uf.Learner.load(tmp_path / "saved", device="cpu")
    np.testing.assert_array_equal(loaded.novelty(images), learner.novelty(images))
    with pytest.raises(OSError, match="could not download the weights of torchvision:shufflenet"):
        uf.Learner(backbone="torchvision:shufflenet_v2_x0_5").learn(images, labels)


@pytest.mark.parametrize("method", ["prototypes", "lucir"])
def test_a_timm_model_has_its_own_preprocessing(shapes, tmp_path, monkeypatch, method):
    name = "test_vit.r160_in1k"
    state = timm.create_model(name).state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: state)
    learner = uf.Learner(backbone=f"timm:{name}", method=method, image_size=32, epochs=3, lr=0.01)
    learner.learn(*task(shapes, [0, 1]))
    config, framing = timm.get_pretrained_cfg(name), learner._state.framing
    assert learner.encoder.std.flatten().tolist() == list(config.std)
    assert (framing.shape, framing.crop) == ((3, 32, 32), config.crop_pct)
    trained = learner.encoder.backbone.module.norm.weight.cpu()
    assert torch.equal(trained, state["norm.weight"]) == (method == "prototypes")


def test_dinov2s_published_names_reach_timms_and_its_revision_is_kept(
    shapes, tmp_path, monkeypatch
):
    layer = {
        **{f"attention.attention.{part}": (384, 384) for part in ("query", "key", "value")},
        "attention.output.dense": (384, 384),
        "mlp.fc1": (1536, 384),
        "mlp.fc2": (384, 1536),
        "norm1": (384,),
        "norm2": (384,),
    }
    weighted = {
        f"encoder.layer.{i}.{name}": size for i in range(12) for name, size in layer.items()
    }
    weighted |= {"embeddings.patch_embeddings.projection": (384, 3, 14, 14), "layernorm": (384,)}
    sizes = {
        **{f"{name}.weight": size for name, size in weighted.items()},
        **{f"{name}.bias": size[:1] for name, size in weighted.items()},
        **{f"encoder.layer.{i}.layer_scale{j}.lambda1": (384,) for i in range(12) for j in (1, 2)},
        "embeddings.cls_token": (1, 1, 384),
        "embeddings.mask_token": (1, 384),
        "embeddings.position_embeddings": (1, 1370, 384),
    }
    state = {name: torch.full(size, float(i)) for i, (name, size) in enumerate(sizes.items())}
    safetensors.torch.save_file(state, tmp_path / "weights")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: tmp_path / "weights")
    module = pretrained.build("dinov2-small", 28, download=True).module
    parts = [
        state[f"encoder.layer.11.attention.attention.{p}.bias"] for p in ("query", "key", "value")
    ]
    assert torch.equal(module.blocks[11].attn.qkv.bias, torch.cat(parts))
    assert module.pos_embed.shape == (1, 5, 384)
    learner = uf.Learner(backbone="dinov2-small", image_size=28)
    learner.learn(shapes["x_train"][:2], [0, 1])
    learner.save(tmp_path / "saved")
    assert uf.Learner.load(tmp_path / "saved").config["backbone_revision"] == tmp_path.name


@pytest.mark.parametrize(
    ("name", "size", "message"),
    [
        ("timm:resnet18.a1_ink", None, "the nearest name is 'resnet18.a1_in1k'"),
        ("torchvision:resnet-50", None, "the nearest name is 'resnet50'"),
        ("timm:local-dir:/somewhere", None, "expected 'resnet32'"),
        ("dinov2-small", 100, "a multiple of 14"),
    ],
)
def test_a_wrong_name_or_size(name, size, message):
    with pytest.raises(ValueError, match=message):
        pretrained.build(name, size, download=False)


def serve(name, tmp_path, monkeypatch, rename=lambda key: key, **options):
    """Makes random weights stand in for the published ones."""
    from torchvision import models

    state = models.get_model(name, **options).state_dict()
    for key in list(state):
        state[rename(key)] = state.pop(key)
    torch.save(state, tmp_path / "weights.pth")
    url = (tmp_path / "weights.pth").as_uri()
    monkeypatch.setattr(models.get_model_weights(name).DEFAULT.value, "url", url)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))


@pytest.mark.parametrize("name", ["mnasnet0_5", "densenet121"])
def test_backbones_with_versions_or_old_keys_are_learned_and_loaded(
    shapes, tmp_path, monkeypatch, name
):
    serve(
        name,
        tmp_path,
        monkeypatch,
        lambda key: re.sub(r"(layer\d+\.(norm|conv))(\d)\.(?!num)", r"\1.\3.", key),
    )
    images, labels = (part[:4] for part in task(shapes, [0, 1]))
    learner = uf.Learner(backbone=f"torchvision:{name}", image_size=32)
    learner.learn(images, labels)
    learner.save(tmp_path / "saved")
    np.testing.assert_array_equal(
        uf.Learner.load(tmp_path / "saved").novelty(images), learner.novelty(images)
    )


def test_a_vision_transformer_is_built_for_its_weights_size():
    with torch.device("meta"):
        built = pretrained.build("torchvision:vit_h_14", None, download=False)
    assert built.module.image_size == built.framing.height == 518


def test_a_cut_download_is_one_clear_error(tmp_path, monkeypatch):
    serve("shufflenet_v2_x0_5", tmp_path, monkeypatch)
    (tmp_path / "weights.pth").write_bytes((tmp_path / "weights.pth").read_bytes()[:99])

    def cut(*_, **__):
        raise type("RemoteProtocolError", (Exception,), {})("peer closed connection")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", cut)
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", cut)
    for name in ("torchvision:shufflenet_v2_x0_5", "dinov2-small", "timm:test_vit.r160_in1k"):
        with pytest.raises(OSError, match=f"could not download the weights of {name}"):
            pretrained.build(name, None, download=True)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_an_image_reaches_a_timm_model_as_by_its_own_transform(tmp_path, monkeypatch, mode):
    config = timm.get_pretrained_cfg("resnet18.a1_in1k")
    config.crop_mode = mode
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: config)
    built = pretrained.build("timm:resnet18.a1_in1k", None, download=False)
    noise = np.random.default_rng(0).integers(0, 256, (1500, 2100, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "photo.jpg")
    options = timm.data.resolve_data_config(pretrained_cfg=config.to_dict())
    theirs = timm.data.create_transform(**options, normalize=False)(
        Image.open(tmp_path / "photo.jpg")
    )
    assert torch.equal(open_source(tmp_path / "photo.jpg").read(slice(1), built.framing)[0], theirs)
    floats = built.framing(torch.rand(2, 3, 50, 70))
    assert floats.shape == (2, 3, 224, 224) and floats.dtype == torch.float32


@pytest.mark.parametrize("method", ["prototypes", "lucir"])
def test_edits_without_the_backbone_save_what_edits_with_it_do(
    shapes, tmp_path, monkeypatch, method
):
    name = "test_vit.r160_in1k"
    state = timm.create_model(name).state_dict()
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *_, **__: state)
    learner = uf.Learner(backbone=f"timm:{name}", method=method, image_size=32, epochs=1, lr=0.01)
    learner.learn(*task(shapes, [0, 1, 2, 3]))
    images = task(shapes, range(6))[0]
    at_first = learner.novelty(images)
    learner.learn(*task(shapes, [4, 5]))

    def edit(learner):
        learner.drop(3)
        learner.undo()
        learner.merge(0, 1)
        learner.drop(2)
        learner.rename(4, "four")

    learner.save(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(pretrained, "build", lambda *_, **__: pytest.fail("a backbone was built"))
        quick = uf.Learner.load(tmp_path, needs_backbone=False)
        edit(quick)
        quick.save(tmp_path)
        with pytest.raises(ValueError, match="needs_backbone=False"):
            quick.predict(images)
    edit(learner)
    loaded = uf.Learner.load(tmp_path)
    np.testing.assert_array_equal(loaded.novelty(images), learner.novelty(images))
    np.testing.assert_array_equal(loaded.predict(images), learner.predict(images))

    while len(quick.history) > 1:
        quick.undo()
    quick.save(tmp_path)
    np.testing.assert_array_equal(uf.Learner.load(tmp_path).novelty(images), at_first)
