"""Turns a transform of one image, such as torchvision's, into the augmentation of a batch."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from ucl_fast.data.images.resize import Framing

# No noise or normalisation gives a larger value, but a fill of 255 in an image of floats does.
_MAX_VALUE = 8


class PerImage:
    """Calls a transform on each image of a batch, so that each has its own random draw.

    The transform gets floats (c, h, w) in [0, 1]. If it fails on those it gets a PIL image, and
    then uint8. Its result is scaled back to the batch's size, which is the size that the model
    later predicts on. The learner normalises images itself, so a `Normalize` among the steps is
    left out, and a result that looks normalised is an error.

    Python's and NumPy's global generators are seeded while it runs, and restored afterwards.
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
            images = self._transform_each(batch)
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

    def _transform_each(self, batch: Tensor) -> list[Tensor]:
        """Returns the transformed images, from the first form of input that the transform takes."""
        steps, failures = _flatten_steps(self.transform), []
        for name, convert in _FORMS.items():
            try:
                return [_apply_steps(steps, convert(image)) for image in batch]
            except Exception as error:  # A transform may raise anything for a type it lacks.
                failures.append((name, error))
        causes = "; ".join(
            f"as {name}, {type(error).__name__}: {error}" for name, error in failures
        )
        raise ValueError(
            f"augment, {self.__name__}, fails on one image ({causes}); expected a function from "
            "one image to another, or a function of (batch, generator)"
        ) from failures[0][1]


def _as_bytes(image: Tensor) -> Tensor:
    return (image * 255).round().byte()


def _as_pil(image: Tensor) -> Image.Image:
    return Image.fromarray(_as_bytes(image).permute(1, 2, 0).squeeze(2).numpy(force=True))


# An image is offered to a transform in each of these forms in turn, until one works.
_FORMS: dict[str, Callable[[Tensor], Any]] = {
    "floats (c, h, w)": torch.clone,
    "a PIL image": _as_pil,
    "uint8 (c, h, w)": _as_bytes,
}


def _flatten_steps(transform: Any) -> list[Any]:
    """Returns the steps of a chain of transforms, without those that normalise."""
    from torchvision import transforms as v1
    from torchvision.transforms import v2

    if type(transform) in (v1.Compose, v2.Compose, nn.Sequential):
        return [
            step
            for part in getattr(transform, "transforms", transform)
            for step in _flatten_steps(part)
        ]
    return [] if isinstance(transform, v1.Normalize | v2.Normalize) else [transform]


def _apply_steps(steps: list[Any], image: Any) -> Tensor:
    """Applies the steps, and returns their image as floats (c, h, w)."""
    from torchvision.transforms.v2 import functional

    for step in steps:
        image = step(image)
    if isinstance(image, np.ndarray):
        image = image.copy()  # A flip gives negative strides, which torch does not take.
    result: Tensor = functional.to_image(image).as_subclass(Tensor)
    result = result / 255 if result.dtype == torch.uint8 else result.float()
    if result.ndim != 3 or len(result) > 4 or not result.abs().max() <= _MAX_VALUE:
        raise ValueError(
            f"it returned shape {tuple(result.shape)}, with values up to {result.abs().max():g}"
        )
    return result


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds Python's and NumPy's global generators within the block. The trainer seeds torch's."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)  # noqa: NPY002
    try:
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
