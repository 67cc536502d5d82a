"""Runs a user's classifier on the original input, and not on the backbone's crop.

So each image file is decoded twice, once for the classifier and once for the backbone.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ucl_fast.data.base import Source, shorten_list
from ucl_fast.data.images.pixels import to_float
from ucl_fast.data.images.resize import Framing
from ucl_fast.detectors.core.models import evaluating, extract_logits, owner_of
from ucl_fast.models.network import INFERENCE_BATCH
from ucl_fast.ops.inputs import as_tensor

# A batch has at most this many values, since images that no transform scales may be large.
_MAX_BATCH_VALUES = 1 << 24


def check_classifier(given: Any) -> Any:
    """Returns the `classifier` argument, or raises a TypeError if it cannot be called."""
    if given is not None and (isinstance(given, type) or not callable(given)):
        hint = ", such as its predict_proba" * hasattr(given, "predict_proba")
        raise TypeError(
            f"classifier is a {type(given).__name__}; expected a module or a function{hint}"
        )
    return given


def check_transform(given: Any) -> Any:
    """Returns the `classifier_transform` argument, or raises a TypeError if it cannot be called."""
    if given is not None and (isinstance(given, type) or not callable(given)):
        raise TypeError(f"classifier_transform is {given!r}; expected a function of a PIL image")
    return given


def check_class_names(given: Any) -> tuple[str, ...] | None:
    """Returns `class_names` as a tuple. There must be two or more, all distinct and not blank."""
    if given is None:
        return None
    is_listed = isinstance(given, Iterable) and not isinstance(given, str | Mapping | Set)
    names = list(given) if is_listed else []
    if not is_listed or not all(isinstance(name, str) for name in names):
        raise TypeError("class_names is not a list of text; expected one name for each logit")
    if len(names) < 2 or not all(name.strip() for name in names):
        raise ValueError("class_names has an empty name, or under two; expected one for each logit")
    if repeated := [repr(str(name)) for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f"class_names has {shorten_list(repeated)} more than once; give each logit its own "
            "name, and merge those that are one class"
        )
    return tuple(map(str, names))


class FullSizeFraming(Framing):
    """This framing keeps each image's size. Grey images among colour ones become colour."""

    @classmethod
    def like(cls, framing: Framing, channels: int) -> "FullSizeFraming":
        """Returns a framing that decodes as `framing` does, and does not resize.

        It names a transform, so that a large JPEG is decoded at its full size.
        """
        return replace(cls(**asdict(framing)), channels=channels, stretch=True, transform="own")

    def __call__(self, images: Tensor) -> Tensor:
        return self.match_channels(images) if (images.shape[1], self.channels) == (1, 3) else images


@dataclass(frozen=True, eq=False)
class OwnClassifier:
    """This wraps a user's module or function, and the transform that prepares its input."""

    function: Callable[[Tensor], Any]
    transform: Callable[[Image.Image], Any] | None
    n_classes: int

    def logits(self, source: Source, rows: slice, framing: Framing | None) -> Tensor:
        """Returns the classifier's logits for these rows of the source, on the CPU.

        Args:
            framing: The backbone's framing, or None for embeddings.

        Raises:
            ValueError: If the logits have the wrong shape, or a row has NaN or only -inf.
        """
        places = range(len(source))[rows]
        if not places:
            return torch.empty(0, self.n_classes)
        batches: Iterable[Tensor]
        if framing is None:
            batches = (part.clone() for part in source.read(rows, None).split(8 * INFERENCE_BATCH))
        else:
            batches = _stack_batches(self._images(source, places, framing))
        with torch.no_grad(), evaluating(self.function):
            logits = torch.cat([*map(self._run_batch, batches)])
        if (is_bad := logits.isnan().any(1) | (logits == -torch.inf).all(1)).any():
            row = places[int(is_bad.nonzero()[0])]
            name = source.files[row] if source.files else f"row {row}"
            raise ValueError(f"the classifier returned NaN, or -inf for every class, for {name}")
        return logits

    def _images(self, source: Source, places: range, framing: Framing) -> Iterator[Tensor]:
        """Yields each image as the classifier takes it: transformed, or as floats in [0, 1]."""
        full_size = FullSizeFraming.like(framing, source.image_shape()[0])
        for place in places:
            image = source.read(slice(place, place + 1), full_size).cpu()
            if self.transform is None:
                yield to_float(image)[0]
                continue
            pixels = image if image.dtype == torch.uint8 else (image * 255).round().byte()
            picture = Image.fromarray(pixels[0].permute(1, 2, 0).squeeze(2).numpy())
            transformed = self.transform(picture)
            if not isinstance(transformed, Tensor | np.ndarray):
                raise TypeError(
                    f"classifier_transform returned a {type(transformed).__name__}; expected one "
                    "image's tensor or array, as the classifier takes it"
                )
            yield as_tensor(transformed, "the transformed image")

    def _run_batch(self, batch: Tensor) -> Tensor:
        """Returns the checked logits of one batch.

        A module gets the batch on its weights' device and in their type. A function gets it on the
        CPU.
        """
        like = torch.empty(0, dtype=batch.dtype)
        if (module := owner_of(self.function)) is not None:
            tensors = itertools.chain(module.parameters(), module.buffers())
            like = next((tensor for tensor in tensors if tensor.is_floating_point()), like)
        dtype = like.dtype if batch.is_floating_point() else batch.dtype
        logits = extract_logits(self.function(batch.to(like.device, dtype).contiguous()))
        expected = len(batch), self.n_classes
        if not isinstance(logits, Tensor | np.ndarray) or logits.shape != expected:
            actual = (
                tuple(logits.shape) if hasattr(logits, "shape") else f"a {type(logits).__name__}"
            )
            raise ValueError(
                f"the classifier returned {actual}; expected {expected}: for each row, a logit or "
                "a probability for each of class_names"
            )
        values = as_tensor(logits, "the classifier's logits").detach().cpu()
        return values.to(torch.promote_types(values.dtype, torch.float32), copy=True)


def _stack_batches(images: Iterable[Tensor]) -> Iterator[Tensor]:
    """Stacks consecutive images of one shape into batches."""
    for shape, alike in itertools.groupby(images, lambda image: image.shape):
        size = min(INFERENCE_BATCH, max(1, _MAX_BATCH_VALUES // max(1, shape.numel())))
        while batch := [*itertools.islice(alike, size)]:
            yield torch.stack(batch)
