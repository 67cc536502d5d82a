"""Several detectors on one forward pass."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.detectors.adascale import AdaSCALE
from ucl_fast.detectors.core.base import Detector, FeaturesDetector, LogitsDetector
from ucl_fast.detectors.core.feature_maps import FeatureMapsDetector, logits_of
from ucl_fast.detectors.core.models import Model, call_model, owner_of, uncompiled
from ucl_fast.detectors.odin import ODIN, differentiable_copy
from ucl_fast.ops.inputs import Array, as_tensor, like

_ON_GRADIENTS = ODIN, AdaSCALE


def predict_together(
    detectors: Mapping[str, Any], x: Array, *, head: Model | None = None, pool: Model | None = None
) -> dict[str, Array]:
    """Each detector's scores for `x`, without gradients, with every model called once.

    An encoder or a backbone gets its output from a model's pass, if that calls it on `x` as a
    module or a method. ODIN and AdaSCALE take their gradients from the shared pass, and each adds
    one of its own. Any other callable is simply called.

    Args:
        head: The layers from the features to the logits, for an encoder that the model does not
            call. With no detector on features, those from the backbone's maps to the logits.
        pool: Likewise, the layers from the backbone's maps to the encoder's features.
    """
    if not isinstance(detectors, Mapping):
        raise TypeError(f"detectors is a {type(detectors).__name__}; expected {{name: detector}}")
    kinds = LogitsDetector, FeaturesDetector, *_ON_GRADIENTS
    ours: dict[str, Detector] = {n: d for n, d in detectors.items() if isinstance(d, kinds)}
    models, encoders, backbones = _sources(list(ours.values()))
    follows: dict[Model, tuple[Model, Model]] = {}  # what it comes from, and by which layers
    if head is not None:
        if len(encoders or backbones) != 1 or len(models) > 1:
            raise ValueError("head was given; expected detectors on one encoder and one model")
        follows |= dict.fromkeys(models, ((encoders or backbones)[0], head))
    if pool is not None:
        if len(encoders) != 1 or len(backbones) != 1:
            raise ValueError("pool was given; expected detectors on one backbone and one encoder")
        follows[encoders[0]] = backbones[0], pool
    needs_graph = any(isinstance(detector, _ON_GRADIENTS) for detector in ours.values())

    scores = {name: detector(x) for name, detector in detectors.items() if name not in ours}
    inputs = next(iter(ours.values()))._placed(x, "x") if ours else as_tensor(x, "x")
    outputs: dict[Model, Tensor] = {}
    with torch.inference_mode(False), torch.set_grad_enabled(needs_graph):
        inputs = differentiable_copy(inputs) if needs_graph else inputs
        called = [s for s in dict.fromkeys([*models, *encoders, *backbones]) if s not in follows]
        differentiated = {d._model() for d in ours.values() if isinstance(d, _ON_GRADIENTS)}
        for source in _outermost_first(called):
            if source not in outputs:
                fed = inputs.clone()  # a model may change its input in place
                parts = [part for part in called if part not in outputs and part != source]
                with _picking_up(parts, fed, outputs, differentiated):
                    outputs[source] = call_model(source, fed)
        for source, (earlier, layers) in reversed(follows.items()):
            outputs[source] = logits_of(layers, outputs[earlier].clone())
        for name, detector in ours.items():
            output = outputs[detector._model()]
            if isinstance(detector, _ON_GRADIENTS):
                scores[name] = like(detector._score_from(inputs, output), x)
                continue
            reader: Any = detector
            is_logits = isinstance(detector, LogitsDetector)
            read = reader.predict_logits if is_logits else reader.predict_features
            scores[name] = like(read(reader._from_model(output.detach(), inputs.detach())), x)
    return {name: scores[name] for name in detectors}


def _sources(detectors: list[Detector]) -> tuple[list[Model], list[Model], list[Model]]:
    """The distinct models, encoders and backbones. One that is both counts as an encoder."""

    def of(*kinds: type) -> list[Model]:
        return list({d._model(): None for d in detectors if isinstance(d, kinds)})

    on_rows = (
        d for d in detectors if not isinstance(d, FeatureMapsDetector | LogitsDetector | ODIN)
    )
    encoders = list({d._model(): None for d in on_rows})
    backbones = [backbone for backbone in of(FeatureMapsDetector) if backbone not in encoders]
    return of(LogitsDetector, ODIN), encoders, backbones


def _outermost_first(sources: list[Model]) -> list[Model]:
    """The same order, but for a module that is inside another: it comes after that one."""
    owners = [owner for owner in map(owner_of, sources) if owner is not None]
    insides = [{part for part in owner.modules() if part is not owner} for owner in owners]
    return sorted(sources, key=lambda s: sum(owner_of(s) in inside for inside in insides))


@contextlib.contextmanager
def _picking_up(
    parts: list[Model], x: Tensor, outputs: dict[Model, Tensor], differentiated: set[Model]
) -> Iterator[None]:
    """Keeps the output of each part that is called on `x` itself, unchanged."""
    version = x._version
    called: set[Model] = set()

    def before(part: Model, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not keywords and len(arguments) == 1 and arguments[0] is x and x._version == version:
            called.add(part)

    def after(part: Model, _: Any, output: Any) -> None:
        if part in called and part not in outputs and isinstance(output, Tensor):
            outputs[part] = (output if part in differentiated else output.detach()).clone()

    def watched(method: Model) -> Any:
        def call(*arguments: Any, **keywords: Any) -> Any:
            before(method, arguments, keywords)
            output = method(*arguments, **keywords)
            after(method, arguments, output)
            return output

        return call

    with contextlib.ExitStack() as hooks:
        for part in parts:
            owner = owner_of(part)
            if owner is None or isinstance(owner, torch.jit.ScriptModule):
                continue
            hooks.enter_context(uncompiled())
            if isinstance(part, nn.Module):
                hooks.enter_context(part.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(part.register_forward_hook(after))
                continue
            name = getattr(part, "__name__", "")
            if name not in vars(owner) and getattr(owner, name, None) == part:
                vars(owner)[name] = watched(part)  # a method has no hooks, so shadow it for now
                hooks.callback(vars(owner).pop, name, None)
        yield
