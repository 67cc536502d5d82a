"""Plans the export of a learner's `decide`, and describes the inputs that the file takes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ucl_fast.data.base import ArraySource, Source
from ucl_fast.data.images.pixels import to_float
from ucl_fast.data.images.resize import Framing
from ucl_fast.data.rows import Rows
from ucl_fast.deploy.checking import Case, Plan, find_ties
from ucl_fast.deploy.detector_plan import mask_bad_rows, refuse_gradients
from ucl_fast.deploy.graphs import Graph
from ucl_fast.deploy.resize import can_scale, resize_and_crop, scaled_size
from ucl_fast.detectors.core.models import owner_of
from ucl_fast.learner.access import scorer_of
from ucl_fast.learner.learner import Learner
from ucl_fast.learner.novelty import scoring
from ucl_fast.learner.own_classifier import FullSizeFraming
from ucl_fast.learner.state.classifier_classes import ClassifierOutputs
from ucl_fast.learner.state.folds import plan_folds
from ucl_fast.learner.state.state import State
from ucl_fast.models.network import Outputs

_CASE_ROWS = 1024


def plan_learner(learner: Learner, source: Source | None, accept: float, floats: bool) -> Plan:
    """Returns the learner's graph and metadata, and the cases to check the file on.

    The cases are some of the learner's own rows, and those of `source`. A learner that keeps
    features in place of images has its own checked on a second graph, which starts after the
    backbone.
    """
    scorer = scorer_of(learner)
    refuse_gradients(scorer.detector)
    guard, state = scorer.calibrated(accept), scorer.state
    framing, model, threshold = state.framing, state.model, float(guard.threshold)
    scales_in_graph = framing is not None and not floats and can_scale(framing)
    if floats and framing is None:
        raise ValueError("floats is for images; this learner's file takes float32 embeddings")
    _check_classifier(state, scales_in_graph, source)
    device = model.encoder.mean.device
    own_rows = _sample_known_rows(state).to(device)

    def decide(rows: Rows, out: Outputs) -> tuple[Tensor, Tensor]:
        return state.predict_ids(out), mask_bad_rows(scorer(rows, out), ~out.features.isfinite())

    def from_features(features: Tensor) -> tuple[Tensor, Tensor]:
        return decide(Rows(features, True), Outputs(features, model.head(features)))

    def compute(inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the labels and scores of a batch. This is the function that is traced."""
        x = features = inputs
        if framing:
            x = inputs if floats else _as_floats(inputs)
            resized = _as_floats(resize_and_crop(inputs, framing)) if scales_in_graph else x
            features = model.encoder(resized).float()
        out = Outputs(features, model.head(features))
        if state.classifier:
            classifier_output = state.classifier.function(x.contiguous())
            out = ClassifierOutputs(
                features, out.logits, getattr(classifier_output, "logits", classifier_output)
            )
        return decide(Rows(features, True), out)

    def case(inputs: Tensor, rows: Rows, out: Outputs) -> Case:
        """Returns the file's `inputs` with the library's labels and scores for them."""
        is_tied = find_ties(state.class_scores(out)) | (
            isinstance(out, ClassifierOutputs) and find_ties(out.classifier_logits)
        )
        return Case(inputs, state.predict_ids(out), scorer(rows, out), is_tied)

    def own_cases(through_backbone: bool) -> Iterator[Case]:
        """Yields the learner's own rows as cases for the whole file, or for the head's graph."""
        for values in own_rows.split(_CASE_ROWS):
            rows = state.as_rows(values)
            if through_backbone and not rows.are_features:
                rows = Rows(values if floats else _as_bytes(values), False)
                yield case(_as_file_input(rows.values, floats), rows, model.outputs(rows))
            elif through_backbone:
                yield from cases_from(ArraySource(values))
            else:
                yield case(values, rows, model.outputs(rows))

    def cases_from(data: Source) -> Iterator[Case]:
        for inputs in _read_file_inputs(data, framing, scales_in_graph, floats):
            if framing and not scales_in_graph:  # The inputs have their final size already.
                rows = Rows(inputs if floats else inputs.permute(0, 3, 1, 2), False)
                if not state.classifier:
                    yield case(inputs, rows, model.outputs(rows))
                    continue
            ((rows, out),) = scoring.forward_batches(state, ArraySource(inputs), None)
            yield case(inputs, rows, out)

    keeps_no_images = framing is not None and state.keeps_features
    if source is None and keeps_no_images:
        assert framing
        source = _synthetic_images(framing)
    cases = [] if keeps_no_images else list(own_cases(through_backbone=True))
    if source:
        cases += cases_from(source)
    owners = map(owner_of, (model, state.classifier and state.classifier.function))
    modules = [owner for owner in owners if owner is not None]
    # A user's classifier may take only one size, so the file then takes that of the inputs.
    free_axes = {1: "height", 2: "width"} if scales_in_graph and not state.classifier else {}
    if not free_axes and len(shapes := {tuple(case.inputs.shape[1:]) for case in cases}) > 1:
        raise ValueError(f"inputs has the shapes {sorted(shapes)[:3]}; this file can take only one")
    example = cases[0].inputs[:1].to(device)
    if free_axes and framing:
        # These sides are large enough that the tracer treats neither as a special case.
        sides = [3 * side + extra for side, extra in zip(framing.shape[1:], (5, 11), strict=True)]
        example = example.new_zeros(1, *sides, framing.channels)
    head_graph = Graph(
        compute=from_features, threshold=threshold, modules=[model.head], example=own_rows[:1]
    )
    metadata = {
        "classes": sorted({*state.catalogue.answers, *getattr(state.catalogue, "routes", ())}),
        "names": {str(number): name for number, name in sorted(learner.names.items())},
        "accept": accept,
        "detector": type(scorer.detector).__name__,
        "preprocessing": _describe_preprocessing(framing, scales_in_graph, floats),
    }
    graph = Graph(
        compute=compute, threshold=threshold, modules=modules, example=example, free_axes=free_axes
    )
    head_check = head_graph, own_cases(through_backbone=False)
    return Plan(
        graph=graph,
        metadata=metadata,
        known_scores=guard.known_scores,
        cases=cases,
        after_backbone=head_check if keeps_no_images else None,
    )


def _sample_known_rows(state: State) -> Tensor:
    """Returns rows that the threshold was set on, as the ledger stores them."""
    if len(state.fresh):
        return state.fresh.values
    if state.is_cross_validated:
        return state.ledger.values(np.concatenate(plan_folds(state))[:_CASE_ROWS])
    return state.held_out


def _check_classifier(state: State, scales_in_graph: bool, source: Source | None) -> None:
    """Raises a ValueError if the user's own classifier of images cannot go into the file."""
    if not state.classifier or not state.framing:
        return
    if state.classifier.transform:
        raise ValueError(
            "cannot export a learner with a classifier_transform, which runs in Python on a PIL "
            "image; move its work into the classifier, which gets floats (n, c, h, w) in [0, 1]"
        )
    if state.framing.stretch and not scales_in_graph:
        raise ValueError(
            "cannot export: the classifier takes each image at its own size, and this file would "
            "take images that are scaled already; leave out floats, and use a pretrained backbone"
        )
    if scales_in_graph and source is None:
        raise ValueError(
            "inputs is None; your classifier may take only one size of image, so give some of the "
            "size that the file is to take"
        )


def _as_floats(images: Tensor) -> Tensor:
    """Converts images (n, h, w, c) from 0 to 255 into floats (n, c, h, w) from 0 to 1."""
    return images.permute(0, 3, 1, 2).float() / 255


def _as_bytes(images: Tensor) -> Tensor:
    return images if images.dtype == torch.uint8 else (images * 255).round().byte()


def _as_file_input(images: Tensor, floats: bool) -> Tensor:
    """Converts images (n, c, h, w) to the layout and dtype that the file takes."""
    return to_float(images).contiguous() if floats else _as_bytes(images).permute(0, 2, 3, 1)


def _read_file_inputs(
    source: Source, framing: Framing | None, scales_in_graph: bool, floats: bool
) -> Iterator[Tensor]:
    """Yields the source's rows in batches, in the form that the file takes."""
    size = 32 if framing else _CASE_ROWS
    if framing and scales_in_graph:
        size = 1  # Each image keeps its own size, so they cannot be batched.
        framing = FullSizeFraming.like(framing, framing.channels)
    for batch in source.batches(framing, size):
        yield _as_file_input(batch, floats) if framing else batch


def _synthetic_images(framing: Framing) -> Source:
    """Returns three images of noisy blotches, to check a learner that keeps no images."""
    generator = torch.Generator().manual_seed(0)
    size = framing.height, framing.width
    blotches = F.interpolate(torch.rand(3, framing.channels, 5, 5, generator=generator), size)
    noise = torch.rand(blotches.shape, generator=generator)
    return ArraySource(_as_file_input(0.8 * blotches + 0.2 * noise, False))


def _describe_preprocessing(
    framing: Framing | None, scales_in_graph: bool, floats: bool
) -> dict[str, Any]:
    """Returns the metadata that tells the caller how to prepare an input for the file."""
    if framing is None:
        return {"steps": ["Give the embeddings as they were given to the learner."]}
    colours = {1: "grey", 3: "RGB"}.get(framing.channels, f"{framing.channels} channels")
    steps = [f"Decode to 8-bit {colours}, upright, and on white where it is transparent."]
    if framing.adapts_ground:
        steps.append("If over a tenth of its outline is white, lay it on grey (128) instead.")
    if framing.value_range:
        low, high = framing.value_range
        steps.append(f"For grey of more than 8 bits, {low:g} is black and {high:g} is white.")
    height, width = scaled_size(framing)
    if not scales_in_graph and not framing.stretch:
        steps.append("The size must be the input's; nothing is scaled.")
    elif not scales_in_graph:
        target = {"squash": "to", "border": "to fit inside"}.get(
            framing.transform or "", "to cover"
        )
        shape = "" if framing.transform == "squash" else ", keeping its proportions"
        fill = f", filling with the colour {framing.border} of 1" if framing.border else ""
        steps += [
            f"Scale it {target} a height of {height} and a width of {width}{shape}: "
            f"{framing.interpolation}, with antialiasing.",
            f"Keep the central {framing.height} rows and {framing.width} columns{fill}.",
        ]
    if floats:
        steps.append("Divide by 255, and put the channels first. Do not normalise.")
    return {
        "steps": steps,
        "scaled_in_graph": scales_in_graph,
        "scaled_size": [height, width],
        "frame": [framing.height, framing.width],
        "interpolation": framing.interpolation,
    }
