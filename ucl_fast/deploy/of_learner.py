"""A learner's `decide` as a graph, with a description of the inputs that it takes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.data.base import ArraySource, Source
from ucl_fast.data.images.pixels import to_float
from ucl_fast.data.images.resize import Framing
from ucl_fast.data.rows import Rows
from ucl_fast.deploy import scaling
from ucl_fast.deploy.checking import Case, Plan, ties
from ucl_fast.deploy.graphs import Graph
from ucl_fast.deploy.of_detector import refuse_gradients, with_nan
from ucl_fast.detectors.core.models import owner_of
from ucl_fast.learner.access import scorer_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty import scoring
from ucl_fast.learner.own_classifier import Unframed
from ucl_fast.learner.state.classifier_classes import Classified
from ucl_fast.learner.state.state import State
from ucl_fast.models.network import Outputs

_PART = 1024


def plan(learner: Learner, source: Source | None, accept: float, floats: bool) -> Plan:
    scorer = scorer_of(learner)
    refuse_gradients(scorer.detector)
    guard, state = scorer.calibrated(accept), scorer.state
    framing, model, threshold = state.framing, state.model, float(guard.threshold)
    scales = framing is not None and not floats and scaling.can_scale(framing)
    if floats and framing is None:
        raise ValueError("floats is for images; this learner's file takes float32 embeddings")
    _check_classifier(state, scales, source)
    device = model.encoder.mean.device

    def decided(rows: Rows, out: Outputs) -> tuple[Tensor, Tensor]:
        return state.ids_of(out), with_nan(scorer(rows, out), ~out.features.isfinite())

    def from_features(features: Tensor) -> tuple[Tensor, Tensor]:
        return decided(Rows(features, True), Outputs(features, model.head(features)))

    def compute(inputs: Tensor) -> tuple[Tensor, Tensor]:
        x = features = inputs
        if framing:
            x = inputs if floats else _as_floats(inputs)
            seen = _as_floats(scaling.framed(inputs, framing)) if scales else x
            features = model.encoder(seen).float()
        out = Outputs(features, model.head(features))
        if state.classifier:
            own = state.classifier.function(x.contiguous())
            out = Classified(features, out.logits, getattr(own, "logits", own))
        return decided(Rows(features, True), out)

    def case(inputs: Tensor, rows: Rows, out: Outputs) -> Case:
        is_tied = ties(out.logits) | (isinstance(out, Classified) and ties(out.own))
        return Case(inputs, state.ids_of(out), scorer(rows, out), is_tied)

    def held_out(whole: bool) -> Iterator[Case]:
        for values in state.held_out.split(_PART):
            rows = state.stored(values)
            if whole and not rows.are_features:
                rows = Rows(values if floats else _as_bytes(values), False)
                yield case(_as_given(rows.values, floats), rows, model.outputs(rows))
            elif whole:
                yield from read(ArraySource(values))
            else:
                yield case(values, rows, model.outputs(rows))

    def read(given: Source) -> Iterator[Case]:
        for inputs in _inputs(given, framing, scales, floats):
            if framing and not scales:  # framed already
                rows = Rows(inputs if floats else inputs.permute(0, 3, 1, 2), False)
                if not state.classifier:
                    yield case(inputs, rows, model.outputs(rows))
                    continue
            ((rows, out),) = scoring.passes(state, ArraySource(inputs), None)
            yield case(inputs, rows, out)

    has_tail = framing is not None and state.keeps_features
    if source is None and has_tail:
        assert framing
        source = _made_up(framing)
    cases = [*([] if has_tail else held_out(True)), *(read(source) if source else [])]
    owners = map(owner_of, (model, state.classifier and state.classifier.function))
    modules = [owner for owner in owners if owner is not None]
    # A user's classifier may take only one size, so the file then takes that of the inputs.
    free = {1: "height", 2: "width"} if scales and not state.classifier else {}
    if not free and len(shapes := {tuple(case.inputs.shape[1:]) for case in cases}) > 1:
        raise ValueError(f"inputs has the shapes {sorted(shapes)[:3]}; this file can take only one")
    example = cases[0].inputs[:1].to(device)
    if free and framing:  # large enough that the tracing takes no size for a special one
        sides = [3 * side + more for side, more in zip(framing.shape[1:], (5, 11), strict=True)]
        example = example.new_zeros(1, *sides, framing.channels)
    tail = Graph(from_features, threshold, [model.head], state.held_out[:1])
    metadata = {
        "classes": sorted({*state.catalogue.answers, *getattr(state.catalogue, "routes", ())}),
        "names": {str(number): name for number, name in sorted(learner.names.items())},
        "accept": accept,
        "detector": type(scorer.detector).__name__,
        "preprocessing": _preprocessing(framing, scales, floats),
    }
    return Plan(
        Graph(compute, threshold, modules, example, free), metadata, guard.known_scores, cases,
        (tail, held_out(False)) if has_tail else None,
    )  # fmt: skip


def _check_classifier(state: State, scales: bool, source: Source | None) -> None:
    if not state.classifier or not state.framing:
        return
    if state.classifier.transform:
        raise ValueError(
            "cannot export a learner with a classifier_transform, which runs in Python on a PIL "
            "image; move its work into the classifier, which gets floats (n, c, h, w) in [0, 1]"
        )
    if state.framing.stretch and not scales:
        raise ValueError(
            "cannot export: the classifier takes each image at its own size, and this file would "
            "take images that are scaled already; leave out floats, and use a pretrained backbone"
        )
    if scales and source is None:
        raise ValueError(
            "inputs is None; your classifier may take only one size of image, so give some of the "
            "size that the file is to take"
        )


def _as_floats(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2).float() / 255


def _as_bytes(images: Tensor) -> Tensor:
    return images if images.dtype == torch.uint8 else (images * 255).round().byte()


def _as_given(images: Tensor, floats: bool) -> Tensor:
    """Images (n, c, h, w) as the file takes them."""
    return to_float(images).contiguous() if floats else _as_bytes(images).permute(0, 2, 3, 1)


def _inputs(
    source: Source, framing: Framing | None, scales: bool, floats: bool
) -> Iterator[Tensor]:
    """The source's rows as the file takes them."""
    size = 1 if scales else 32 if framing else _PART
    if framing and scales:
        framing = Unframed.like(framing, framing.channels)
    for batch in source.batches(framing, size):
        yield _as_given(batch, floats) if framing else batch


def _made_up(framing: Framing) -> Source:
    """Blotches under noise, for a learner that keeps no image."""
    generator = torch.Generator().manual_seed(0)
    size = framing.height, framing.width
    blotches = F.interpolate(torch.rand(3, framing.channels, 5, 5, generator=generator), size)
    noise = torch.rand(blotches.shape, generator=generator)
    return ArraySource(_as_given(0.8 * blotches + 0.2 * noise, False))


def _preprocessing(framing: Framing | None, scales: bool, floats: bool) -> dict[str, Any]:
    """What is left to the caller."""
    if framing is None:
        return {"steps": ["Give the embeddings as they were given to the learner."]}
    colours = {1: "grey", 3: "RGB"}.get(framing.channels, f"{framing.channels} channels")
    steps = [f"Decode to 8-bit {colours}, upright, and on white where it is transparent."]
    if framing.adapts_ground:
        steps.append("If over a tenth of its outline is white, lay it on grey (128) instead.")
    if framing.value_range:
        low, high = framing.value_range
        steps.append(f"For grey of more than 8 bits, {low:g} is black and {high:g} is white.")
    height, width = scaling.scaled_size(framing)
    if not scales and not framing.stretch:
        steps.append("The size must be the input's; nothing is scaled.")
    elif not scales:
        how = {"squash": "to", "border": "to fit inside"}.get(framing.transform or "", "to cover")
        shape = "" if framing.transform == "squash" else ", keeping its proportions"
        fill = f", filling with the colour {framing.border} of 1" if framing.border else ""
        steps += [
            f"Scale it {how} a height of {height} and a width of {width}{shape}: "
            f"{framing.interpolation}, with antialiasing.",
            f"Keep the central {framing.height} rows and {framing.width} columns{fill}.",
        ]
    if floats:
        steps.append("Divide by 255, and put the channels first. Do not normalise.")
    return {
        "steps": steps,
        "scaled_in_graph": scales,
        "scaled_size": [height, width],
        "frame": [framing.height, framing.width],
        "interpolation": framing.interpolation,
    }
