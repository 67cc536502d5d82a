"""Pretrained backbones by name, each with its own preprocessing."""

import contextlib
import difflib
import importlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ucl_fast.data.images.resize import Framing

DINOV2 = "dinov2-small"
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PATCH = 14
# The names in facebook/dinov2-small, and timm's for the same network.
_DINOV2_NAMES = {
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention\.query": "attn.qkv",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
}


@dataclass(frozen=True)
class Pretrained:
    """A backbone without its classifier, and the preprocessing that it was trained with."""

    module: nn.Module
    framing: Framing
    mean: tuple[float, ...]
    std: tuple[float, ...]
    revision: str | None = None


def check_name(name: str) -> None:
    """Raises a ValueError unless the name has the form of a pretrained backbone's."""
    library, _, model = name.partition(":")
    known = name == DINOV2 or library in ("timm", "torchvision")
    if not known or not (name == DINOV2 or re.fullmatch(r"\w[\w.-]*", model)):
        raise ValueError(
            f"backbone is {name!r}; expected 'resnet32', {DINOV2!r}, 'timm:NAME', "
            "'torchvision:NAME', an nn.Module, or None for embeddings"
        )


def build(name: str, image_size: int | None, *, download: bool) -> Pretrained:
    """Builds the named backbone. Without `download` its weights are random, and no file is read."""
    check_name(name)
    library, _, model = name.partition(":")
    builder = {DINOV2: _dinov2, "timm": _timm, "torchvision": _torchvision}[library]
    with torch.random.fork_rng([]):
        return builder(model, image_size, download)


@contextlib.contextmanager
def _download_errors(name: str, download: bool) -> Iterator[None]:
    """Turns a failed download into one OSError.

    A cut download may raise the hub's, httpx's, pickle's or safetensors' own errors.
    """
    try:
        yield
    except Exception as error:
        if not download:
            raise
        reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
        raise OSError(
            f"could not download the weights of {name} ({reason}); try again, after deleting a cut "
            "file from the cache under HF_HOME or TORCH_HOME"
        ) from error


def _import_timm() -> Any:
    try:
        return importlib.import_module("timm")
    except ImportError:
        raise ImportError(
            "this backbone needs timm; install it with: pip install 'ucl-fast[pretrained]'"
        ) from None


def _unknown_name_error(library: str, name: str, known: list[str]) -> ValueError:
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
    return ValueError(f"{library} has no pretrained {name!r}; the nearest name is {nearest!r}")


def _timm(name: str, image_size: int | None, download: bool) -> Pretrained:
    timm = _import_timm()
    known = timm.list_pretrained()
    if name not in known and name not in {tagged.partition(".")[0] for tagged in known}:
        raise _unknown_name_error("timm", name, known)
    config = timm.get_pretrained_cfg(name)
    sized = {"img_size": image_size} if image_size and config.fixed_input_size else {}
    with _download_errors(f"timm:{name}", download):
        module = timm.create_model(name, pretrained=download, num_classes=0, **sized)
    channels, *sides = config.input_size
    height, width = (image_size, image_size) if image_size else sides
    framing = Framing(
        channels,
        height,
        width,
        config.crop_pct,
        config.interpolation,
        transform=config.crop_mode,
        border=tuple(config.mean) if config.crop_mode == "border" else None,
    )
    return Pretrained(module, framing, config.mean, config.std)


def _torchvision(name: str, image_size: int | None, download: bool) -> Pretrained:
    from torchvision import models

    if name not in (known := models.list_models(models)):
        raise _unknown_name_error("torchvision", name, known)
    weights = models.get_model_weights(name).DEFAULT
    steps = weights.transforms()
    side = image_size or steps.crop_size[0]
    if name.startswith(("vit", "maxvit")) and side != steps.crop_size[0]:
        raise ValueError(f"image_size is {side}; {name} takes only {steps.crop_size[0]}")
    options: dict[str, Any] = {"image_size": side} if name.startswith("vit") else {}
    if name in ("googlenet", "inception_v3"):
        options["init_weights"] = False
    with _download_errors(f"torchvision:{name}", download):
        module = models.get_model(name, weights=weights if download else None, **options)
    if hasattr(module, "aux_logits"):  # the Inception models, set as for their own weights
        module.transform_input, module.aux_logits = True, False
        module.AuxLogits = module.aux1 = module.aux2 = None
    last = [path for path, layer in module.named_modules() if isinstance(layer, nn.Linear)]
    if last:
        module.set_submodule(last[-1], nn.Identity())
    else:  # SqueezeNet
        module.classifier = nn.AdaptiveAvgPool2d(1)
    crop = steps.crop_size[0] / steps.resize_size[0]
    framing = Framing(3, side, side, crop, steps.interpolation.value, transform="torchvision")
    return Pretrained(module, framing, tuple(steps.mean), tuple(steps.std))


def _dinov2(_: str, image_size: int | None, download: bool) -> Pretrained:
    """Builds DINOv2 (Oquab et al. 2023) in timm's implementation, with Meta's own weights."""
    timm, side = _import_timm(), image_size or 224
    if side % _PATCH:
        raise ValueError(f"image_size is {side}; {DINOV2} expects a multiple of {_PATCH}")
    module = timm.create_model("vit_small_patch14_dinov2", num_classes=0, img_size=side)
    revision = None
    if download:
        hub = importlib.import_module("huggingface_hub")
        with _download_errors(DINOV2, download):
            path = Path(hub.hf_hub_download("facebook/dinov2-small", "model.safetensors"))
            state = _rename_for_timm(safetensors.torch.load_file(path))
        revision = path.parent.name  # the hub's cache has a folder for each commit
        grid = [side // _PATCH] * 2
        resample = timm.layers.resample_abs_pos_embed
        state["pos_embed"] = resample(state["pos_embed"], grid, antialias=False)
        module.load_state_dict(state)
    framing = Framing(3, side, side, 224 / 256, "bicubic", transform="torchvision")
    return Pretrained(module, framing, *_IMAGENET, revision)


def _rename_for_timm(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns Meta's weights under timm's names, with query, key and value in one matrix."""
    renamed = {}
    for name, values in state.items():
        if re.search(r"\.key\.|\.value\.|mask_token", name):
            continue
        if ".query." in name:
            values = torch.cat([state[name.replace("query", x)] for x in ("query", "key", "value")])
        for theirs, timms in _DINOV2_NAMES.items():
            name = re.sub(theirs, timms, name)
        renamed[name] = values
    return renamed
