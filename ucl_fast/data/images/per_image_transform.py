"""A transform of one image, such as torchvision's, as the augmentation of a batch."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ucl_fast.data.images.resize import Framing

_LARGEST = 8  # past any noise or normalisation, as a fill of 255 in an image of floats is


class PerImage:
    """Calls a transform on each image, so that each has a draw of its own.

    The transform gets floats (c, h, w) in [0, 1]; if it fails on those, a PIL image, and then
    uint8. What it returns is brought back to the batch's size, which is the one that the model is
    later given. For the same reason a `Normalize` among its steps is left out.
    """

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self.transform = transform
        self.__name__ = getattr(transform, "__name__", type(transform).__name__)

    def __repr__(self) -> str:
        return f"PerImage({self.transform!r})"

    def __call__(self, batch: Tensor, generator: torch.Generator) -> Tensor:
        """Augments images (n, c, h, w), or embeddings (n, d) a row at a time."""
        seed = int(torch.randint(1 << 31, (), generator=generator, device=generator.device))
        with _seeded(seed):
            if batch.ndim == 2:
                return torch.stack([torch.as_tensor(self.transform(x)) for x in batch.clone()])
            images = self._transformed(batch)
        outside = sum(((image - 0.5).abs() > 5 / 6).float().mean() for image in images)
        if outside > len(images) / 5:
            raise ValueError(
                f"augment, {self.__name__}, returned many values far outside [0, 1]; leave out its "
                "normalisation, since the learner does that itself, for training and predicting"
            )
        _, channels, height, width = batch.shape
        frame = Framing(channels, height, width)
        framed = [frame(image[None]).to(batch) for image in images]
        return torch.cat(framed).contiguous(memory_format=torch.channels_last)

    def _transformed(self, batch: Tensor) -> list[Tensor]:
        steps, failures = _steps(self.transform), []
        for name, convert in _FORMS.items():
            try:
                return [_through(steps, convert(image)) for image in batch]
            except Exception as error:  # a transform may raise anything for a type it does not take
                failures.append((name, error))
        told = "; ".join(f"as {name}, {type(error).__name__}: {error}" for name, error in failures)
        raise ValueError(
            f"augment, {self.__name__}, fails on one image ({told}); expected a function from one "
            "image to another, or a function of (batch, generator)"
        ) from failures[0][1]


def _as_bytes(image: Tensor) -> Tensor:
    return (image * 255).round().byte()


def _as_pil(image: Tensor) -> Image.Image:
    return Image.fromarray(_as_bytes(image).permute(1, 2, 0).squeeze(2).numpy(force=True))


_FORMS: dict[str, Callable[[Tensor], Any]] = {
    "floats (c, h, w)": torch.clone,
    "a PIL image": _as_pil,
    "uint8 (c, h, w)": _as_bytes,
}


def _steps(transform: Any) -> list[Any]:
    """Returns the steps of a chain of transforms, without those that normalise."""
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    if type(transform) in (v1.Compose, v2.Compose, nn.Sequential):
        return [step for own in getattr(transform, "transforms", transform) for step in _steps(own)]
    return [] if isinstance(transform, v1.Normalize | v2.Normalize) else [transform]


def _through(steps: list[Any], image: Any) -> Tensor:
    """Applies the steps, and returns their image as floats (c, h, w)."""
    from torchvision.transforms.v2 import functional

    for step in steps:
        image = step(image)
    if isinstance(image, np.ndarray):
        image = image.copy()  # torch takes no negative strides, which a flip gives
    made: Tensor = functional.to_image(image).as_subclass(Tensor)
    made = made / 255 if made.dtype == torch.uint8 else made.float()
    if made.ndim != 3 or len(made) > 4 or not made.abs().max() <= _LARGEST:
        raise ValueError(
            f"it returned shape {tuple(made.shape)}, with values up to {made.abs().max():g}"
        )
    return made


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds Python's and NumPy's global generators until the way out. Training does torch's."""
    pythons, numpys = random.getstate(), np.random.get_state(legacy=False)  # noqa: NPY002
    try:
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)  # noqa: NPY002
