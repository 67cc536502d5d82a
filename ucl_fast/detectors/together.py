"""Several detectors on one forward pass."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ucl_fast.detectors.base import Detector, FeaturesDetector, LogitsDetector
from ucl_fast.detectors.models import Model, call_model
from ucl_fast.detectors.odin import ODIN, differentiable_copy
from ucl_fast.ops.inputs import Array, as_tensor, like


def predict_together(
    detectors: Mapping[str, Any], x: Array, *, head: Model | None = None
) -> dict[str, Array]:
    """Each detector's scores for `x`, without gradients, with every model called once.

    An encoder that is a part of a model gets its features from that model's pass. ODIN takes its
    gradient from the shared pass, and adds one of its own. Any other callable is simply called.

    Args:
        head: The layers from the features to the logits, for an encoder that is a method such as
            `model.features`, whose output cannot be picked up from within the model's pass.
    """
    if not isinstance(detectors, Mapping):
        raise TypeError(f"detectors is a {type(detectors).__name__}; expected {{name: detector}}")
    kinds = LogitsDetector, FeaturesDetector, ODIN
    ours: dict[str, Detector] = {n: d for n, d in detectors.items() if isinstance(d, kinds)}
    encoders = {d._model(): None for d in ours.values() if isinstance(d, FeaturesDetector)}
    models = {d._model(): None for d in ours.values() if not isinstance(d, FeaturesDetector)}
    if head is not None and (len(encoders) != 1 or len(models) > 1):
        raise ValueError("head was given; expected detectors on one encoder and one model")
    needs_graph = any(isinstance(detector, ODIN) for detector in ours.values())

    scores = {name: detector(x) for name, detector in detectors.items() if name not in ours}
    inputs = next(iter(ours.values()))._placed(x, "x") if ours else as_tensor(x, "x")
    outputs: dict[Model, Tensor] = {}
    with torch.inference_mode(False), torch.set_grad_enabled(needs_graph):
        inputs = differentiable_copy(inputs) if needs_graph else inputs
        for model in models:
            fed = inputs.clone()  # a model may change its input in place
            if head is None:
                with _picking_up([e for e in encoders if e not in outputs], fed, outputs):
                    outputs[model] = call_model(model, fed)
            else:
                (encoder,) = encoders
                outputs[encoder] = call_model(encoder, fed)
                outputs[model] = call_model(head, outputs[encoder].clone())
        for name, detector in ours.items():
            source = detector._model()
            if isinstance(detector, ODIN):
                scores[name] = like(detector._score_from(inputs, outputs[source]), x)
                continue
            if source not in outputs:
                with torch.no_grad():
                    outputs[source] = call_model(source, inputs.clone())
            is_logits = isinstance(detector, LogitsDetector)
            read = getattr(detector, "predict_logits" if is_logits else "predict_features")
            scores[name] = like(read(outputs[source].detach()), x)
    return {name: scores[name] for name in detectors}


@contextlib.contextmanager
def _picking_up(encoders: list[Model], x: Tensor, outputs: dict[Model, Tensor]) -> Iterator[None]:
    """Keeps the output of each encoder that is called on `x` itself, unchanged."""
    version = x._version
    called: set[nn.Module] = set()

    def before(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if not keywords and len(arguments) == 1 and arguments[0] is x and x._version == version:
            called.add(module)

    def after(module: nn.Module, _: Any, output: Any) -> None:
        if module in called and module not in outputs and isinstance(output, Tensor):
            outputs[module] = output.detach().clone()

    with contextlib.ExitStack() as hooks:
        for encoder in encoders:
            if isinstance(encoder, nn.Module) and not isinstance(encoder, torch.jit.ScriptModule):
                hooks.enter_context(encoder.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(encoder.register_forward_hook(after))
        yield
