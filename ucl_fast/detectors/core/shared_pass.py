"""Runs several detectors on one forward pass of their model."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.detectors.adascale import AdaSCALE
from ucl_fast.detectors.core.base import Detector
from ucl_fast.detectors.core.feature_maps import FeatureMapsDetector, apply_head
from ucl_fast.detectors.core.features import FeaturesDetector
from ucl_fast.detectors.core.logits import LogitsDetector
from ucl_fast.detectors.core.models import Model, call_model, owner_of, uncompiled
from ucl_fast.detectors.odin import ODIN, differentiable_copy
from ucl_fast.ops.inputs import Array, as_tensor, like

_GRADIENT_DETECTORS = ODIN, AdaSCALE


def predict_together(
    detectors: Mapping[str, Any], x: Array, *, head: Model | None = None, pool: Model | None = None
) -> dict[str, Array]:
    """Scores a batch with several detectors, and calls each model only once.

    An encoder or a backbone takes its output from the model's pass, if the model calls it on `x` as
    a submodule or a method. A compiled model runs uncompiled in such a pass. ODIN and AdaSCALE take
    their gradients from the shared pass, and each adds one pass of its own. Any other callable is
    simply called on `x`.

    Args:
        detectors: The detectors by name.
        x: A batch of the model's inputs.
        head: The layers from the features to the logits, for an encoder that the model does not
            call. With no detector on features, give those from the backbone's maps to the logits.
        pool: The layers from the backbone's maps to the encoder's features, for a backbone that the
            encoder does not call.

    Returns:
        Each detector's scores, under its name. Those of our detectors have no gradient.

    Raises:
        TypeError: `detectors` is not a mapping.
        ValueError: `head` or `pool` is given, and the detectors do not have exactly one encoder or
            backbone to apply it to, or `head` is given for several models.

    Examples:
        >>> import torch
        >>> from torch import nn
        >>> from ucl_fast.detectors import EnergyBased, MaxSoftmax, predict_together
        >>> model = nn.Linear(8, 3)
        >>> both = {"energy": EnergyBased(model), "softmax": MaxSoftmax(model)}
        >>> scores = predict_together(both, torch.randn(5, 8))
        >>> list(scores), scores["energy"].shape
        (['energy', 'softmax'], torch.Size([5]))
    """
    if not isinstance(detectors, Mapping):
        raise TypeError(f"detectors is a {type(detectors).__name__}; expected {{name: detector}}")
    kinds = LogitsDetector, FeaturesDetector, *_GRADIENT_DETECTORS
    ours: dict[str, Detector] = {n: d for n, d in detectors.items() if isinstance(d, kinds)}
    models, encoders, backbones = _distinct_models(list(ours.values()))
    # These models are not called. Each one's output comes from (an earlier model, further layers).
    derived: dict[Model, tuple[Model, Model]] = {}
    if head is not None:
        if len(encoders or backbones) != 1 or len(models) > 1:
            raise ValueError("head was given; expected detectors on one encoder and one model")
        derived |= dict.fromkeys(models, ((encoders or backbones)[0], head))
    if pool is not None:
        if len(encoders) != 1 or len(backbones) != 1:
            raise ValueError("pool was given; expected detectors on one backbone and one encoder")
        derived[encoders[0]] = backbones[0], pool
    needs_graph = any(isinstance(detector, _GRADIENT_DETECTORS) for detector in ours.values())

    scores = {name: detector(x) for name, detector in detectors.items() if name not in ours}
    inputs = next(iter(ours.values()))._to_device(x, "x") if ours else as_tensor(x, "x")
    outputs: dict[Model, Tensor] = {}
    with torch.inference_mode(False), torch.set_grad_enabled(needs_graph):
        inputs = differentiable_copy(inputs) if needs_graph else inputs
        called = [s for s in dict.fromkeys([*models, *encoders, *backbones]) if s not in derived]
        differentiated = {
            d._require_model() for d in ours.values() if isinstance(d, _GRADIENT_DETECTORS)
        }
        for source in _outermost_first(called):
            if source not in outputs:
                model_input = inputs.clone()  # A model may change its input in place.
                parts = [part for part in called if part not in outputs and part != source]
                with _capture_outputs(parts, model_input, outputs, differentiated):
                    outputs[source] = call_model(source, model_input)
        for source, (earlier, layers) in reversed(derived.items()):
            outputs[source] = apply_head(layers, outputs[earlier].clone())
        for name, detector in ours.items():
            output = outputs[detector._require_model()]
            if isinstance(detector, _GRADIENT_DETECTORS):
                scores[name] = like(detector._score_from(inputs, output), x)
                continue
            reader: Any = detector
            is_logits = isinstance(detector, LogitsDetector)
            read = reader.predict_logits if is_logits else reader.predict_features
            scores[name] = like(read(reader._convert_output(output.detach(), inputs.detach())), x)
    return {name: scores[name] for name in detectors}


def _distinct_models(detectors: list[Detector]) -> tuple[list[Model], list[Model], list[Model]]:
    """Returns the distinct models, encoders and backbones. An encoder is never a backbone."""

    def models_of(*kinds: type) -> list[Model]:
        return list({d._require_model(): None for d in detectors if isinstance(d, kinds)})

    on_rows = (
        d for d in detectors if not isinstance(d, FeatureMapsDetector | LogitsDetector | ODIN)
    )
    encoders = list({d._require_model(): None for d in on_rows})
    backbones = [
        backbone for backbone in models_of(FeatureMapsDetector) if backbone not in encoders
    ]
    return models_of(LogitsDetector, ODIN), encoders, backbones


def _outermost_first(sources: list[Model]) -> list[Model]:
    """Sorts the callables so that a submodule comes after the modules that contain it."""
    owners = [owner for owner in map(owner_of, sources) if owner is not None]
    submodules = [{part for part in owner.modules() if part is not owner} for owner in owners]
    return sorted(sources, key=lambda s: sum(owner_of(s) in parts for parts in submodules))


@contextlib.contextmanager
def _capture_outputs(
    parts: list[Model], x: Tensor, outputs: dict[Model, Tensor], differentiated: set[Model]
) -> Iterator[None]:
    """Stores in `outputs` the output of each part that is called on `x` itself, unchanged.

    Only the outputs of the parts in `differentiated` keep their graph.
    """
    version = x._version
    called: set[Model] = set()

    def before(part: Model, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not keywords and len(arguments) == 1 and arguments[0] is x and x._version == version:
            called.add(part)

    def after(part: Model, _: Any, output: Any) -> None:
        if part in called and part not in outputs and isinstance(output, Tensor):
            outputs[part] = (output if part in differentiated else output.detach()).clone()

    def watch(method: Model) -> Any:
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
                # A method has no hooks, so an instance attribute shadows it during the pass.
                vars(owner)[name] = watch(part)
                hooks.callback(vars(owner).pop, name, None)
        yield
