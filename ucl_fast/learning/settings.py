"""A learner's settings: checked once, described for results, and stored without code."""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from ucl_fast.data.augment import CropFlip
from ucl_fast.data.framing import MAX_SIDE, check_value_range
from ucl_fast.learning import pretrained
from ucl_fast.learning.files import digest, pack
from ucl_fast.learning.methods import Distill, Lucir, Method, Prototypes
from ucl_fast.learning.novelty import resolve_detector
from ucl_fast.learning.pseudo_labels import check_clusterer
from ucl_fast.learning.refine import Refine
from ucl_fast.learning.training import Augment, Training
from ucl_fast.ops.inputs import check_count, check_real

METHODS: dict[str, Method | Prototypes] = {
    "distill": Distill(),
    "lucir": Lucir(),
    "refine": Refine(),
    "prototypes": Prototypes(),
}
PARTS = ("backbone", "method", "clusterer", "detector", "augment")  # may be the user's own objects
_STORABLE: dict[str, Any] = {
    kind.__name__: kind for kind in (Distill, Lucir, Refine, Prototypes, CropFlip)
}


@dataclass(frozen=True)
class Settings:
    """`Learner` describes the fields."""

    backbone: str | nn.Module | None
    method: Method | Prototypes
    clusterer: Any
    detector: Any
    augment: Augment | None
    memory: int
    seed: int
    holdout: float
    image_size: int | None
    value_range: tuple[float, float] | None
    training: Training

    @property
    def keeps_features(self) -> bool:
        """Whether the backbone never changes, so that features can stand in for the inputs."""
        return self.backbone is None or isinstance(self.method, Prototypes)

    @property
    def is_pretrained(self) -> bool:
        return _is_pretrained(self.backbone)

    def own_parts(self) -> dict[str, Any]:
        """The objects of the user's own."""
        return {
            part: getattr(self, part)
            for part in PARTS
            if isinstance(stored := _stored(getattr(self, part)), dict) and "own" in stored
        }

    def own_checksums(self) -> dict[str, str]:
        """Tells apart such objects that have one name, by their code or their weights."""
        return {f"{part}_checksum": _checksum(value) for part, value in self.own_parts().items()}

    def described(self) -> dict[str, Any]:
        named = [name for name, method in METHODS.items() if method == self.method]
        return {
            **{part: describe(getattr(self, part)) for part in PARTS},
            "method": named[0] if named else describe(self.method),
            **self._plain(),
        }

    def stored(self) -> dict[str, Any]:
        """As JSON. A part of the user's own is only named, and `restored` asks for it."""
        return {**{part: _stored(getattr(self, part)) for part in PARTS}, **self._plain()}

    def _plain(self) -> dict[str, Any]:
        keys = "memory", "seed", "holdout", "image_size"
        stated = {"value_range": list(self.value_range)} if self.value_range else {}
        return (
            {key: getattr(self, key) for key in keys} | stated | dataclasses.asdict(self.training)
        )


def make_settings(
    *,
    backbone: str | nn.Module | None,
    method: str | Method | Prototypes | None,
    clusterer: Any,
    detector: Any,
    augment: bool | Augment | None,
    memory: int | None,
    seed: int,
    holdout: float,
    image_size: int | None,
    value_range: tuple[float, float] | None,
    **training: Any,
) -> Settings:
    """Checks a learner's arguments, and fills in those that follow the backbone or the method."""
    if not isinstance(backbone, str | nn.Module | None):
        raise TypeError(f"backbone is {backbone!r}; expected a name, an nn.Module or None")
    is_pretrained = _is_pretrained(backbone)
    if is_pretrained:
        pretrained.check_name(str(backbone))
    if method is None:
        method = "prototypes" if is_pretrained or backbone is None else "distill"
    if not isinstance(method, Method | Prototypes) and method not in list(METHODS):
        error = ValueError if isinstance(method, str) else TypeError
        raise error(f"method is {method!r}; expected {', '.join(METHODS)} or a Method")
    chosen = METHODS[method] if isinstance(method, str) else method
    if backbone == "resnet32" and isinstance(chosen, Prototypes):
        raise ValueError("method is 'prototypes', which trains nothing; give a pretrained backbone")
    if backbone is None and isinstance(chosen, Refine):
        raise ValueError("method is 'refine', which rotates images; embeddings need another")
    if not isinstance(augment, bool | None) and not callable(augment):
        raise TypeError(f"augment is {augment!r}; expected True, False or a function")
    if augment is True:
        augment = backbone is not None and CropFlip()
    if check_real(holdout, "holdout", zero=True) > 0.5:
        raise ValueError(f"holdout is {holdout}; expected a share from 0 to 0.5")
    clusterer = chosen.clusterer if clusterer is None else clusterer
    detector = chosen.detector if detector is None else detector
    check_clusterer(clusterer)
    resolve_detector(detector)
    if image_size is not None and check_count(image_size, "image_size") > MAX_SIDE:
        raise ValueError(f"image_size is {image_size}; expected at most {MAX_SIDE}")
    if backbone is None and value_range is not None:
        raise ValueError("value_range is for images, and a learner with no backbone takes none")
    if memory is None:
        memory = 10_000 if backbone is None or isinstance(chosen, Prototypes) else 2000
    if training["first_epochs"] is None:
        training["first_epochs"] = training["epochs"]
    return Settings(
        backbone, chosen, clusterer, detector, augment or None,
        check_count(memory, "memory", least=0), check_count(seed, "seed", least=0), float(holdout),
        image_size and int(image_size), check_value_range(value_range), Training(**training),
    )  # fmt: skip


def describe(setting: Any) -> str | None:
    """A name for a setting that holds no address, so that it is the same in every process."""
    if setting is None or isinstance(setting, str):
        return setting
    if dataclasses.is_dataclass(setting):
        return repr(setting)
    return getattr(setting, "__name__", type(setting).__name__)


def _is_pretrained(backbone: object) -> bool:
    return isinstance(backbone, str) and backbone != "resnet32"


def _checksum(part: Any) -> str:
    """Of a module's layers and weights, a function's code, or another object's repr."""
    code = getattr(part, "__code__", None)
    seen = (code.co_code, code.co_names, code.co_consts) if code else part
    text = re.sub(r" at 0x[0-9a-f]+(, file .*?line \d+)?", "", repr(seen))
    weights = pack(part.state_dict()) if isinstance(part, nn.Module) else b""
    return digest(text.encode() + weights)[:16]


def _stored(part: Any) -> Any:
    if part is None or isinstance(part, str):
        return part
    if type(part) in _STORABLE.values():
        return {"class": type(part).__name__, "fields": dataclasses.asdict(part)}
    return {"own": getattr(part, "__name__", type(part).__name__)}


def restored(stored: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the learner that `Settings.stored` came from."""
    arguments = dict(stored)
    for part in PARTS:
        value = stored[part]
        is_own = isinstance(value, dict) and "own" in value
        if given.get(part) is not None:
            if not is_own and part in ("backbone", "method"):
                raise ValueError(f"{part} was given, but the learner was saved with one of ours")
            arguments[part] = given[part]
        elif is_own:
            raise ValueError(
                f"the learner was saved with a {part} of your own, {value['own']}, and a file "
                f"holds no code; pass it again, as in Learner.load(folder, {part}=...)"
            )
        elif isinstance(value, dict):
            arguments[part] = _STORABLE[value["class"]](**value["fields"])
    return arguments
